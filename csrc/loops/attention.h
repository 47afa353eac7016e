// Attention over a float16 cache. Keys are taken a block at a time, which stays in the first-level cache, and the
// softmax is rescaled as its peak rises.
#pragma once

#include "loops/float_gemm.h"
#include "loops/layers.h"

namespace packweight {
namespace {

// The scale is the power of two that brings the row's peak just below 2^15.
float to_cache(const float* x, int64_t count, uint16_t* result) {
  F32 peaks{};
  each_vector(count, [&](auto read, auto) { peaks = larger(peaks, magnitude(read(x))); });
  const uint32_t exponent = smaller(larger(U32(splat(reduce(peaks, Larger{})))[0] >> 23, 15u), 254u) - 14;
  const F32 inverse = F32(splat((254 - exponent) << 23));
  each_vector(count, [&](auto read, auto) {
    const Halves halves = narrow(read(x) * inverse);
    count >= kLanes ? store(result, halves) : void(std::memcpy(result, &halves, count * sizeof *result));
    result += kLanes, count -= kLanes;
  });
  return F32(splat(exponent << 23))[0];
}

// A query that sees nothing, as padding does, gets zeros.
constexpr float kLowestPeak = -1e30f, kLeastTotal = 1e-30f;

PW_INLINE F32 logits(const Queries& a, F32 products) {
  return a.softcap ? capped(products * a.scale, a.softcap) : products * a.scale;
}

PW_INLINE bool is_hidden(const Queries& a, int64_t key) { return key < a.masked && !a.visible[key]; }

PW_INLINE void prefetch_row(const CachedRows& rows, int64_t row) {
  for (int at = 0; at < rows.size; at += 32) __builtin_prefetch(rows.halves + row * rows.stride + at);
}

// One query's scores for `count` keys, with a head's dimensions across the lanes.
PW_INLINE void score_keys(const Queries& a, const float* q, int64_t first, int64_t count, bool prefetch,
                          float* scores) {
  for (int64_t done = 0; done < count; done += kLanes) {
    F32 products[kLanes] = {}, scales;
    const uint16_t* rows[kLanes];
    PW_UNROLL for (int i = 0; i < kLanes; ++i) {
      const int64_t key = first + smaller(done + i, count - 1);
      rows[i] = a.keys.halves + key * a.keys.stride, scales[i] = a.keys.scales[key];
      if (prefetch) prefetch_row(a.keys, key + kLanes), prefetch_row(a.values, key);
    }
    for (int d = 0; d < a.keys.size; d += kLanes) {
      const F32 part = load<F32>(q + d);
      PW_UNROLL for (int i = 0; i < kLanes; ++i) products[i] = fma(widen(load<Halves>(rows[i] + d)), part, products[i]);
    }
    store(scores + done, logits(a, fold<kLanes>(products, Add{}) * scales));
  }
  for (int64_t i = 0; first + i < a.masked && i < count; ++i)
    scores[i] = is_hidden(a, first + i) ? -kInfinity : scores[i];
}

// out = out * kept + weights . values
PW_INLINE void add_values(const CachedRows& values, int64_t first, int64_t count, const float* weights, float kept,
                          float* out) {
  in_batches<8>(0, values.size / kLanes, [&](auto batch, int64_t first_vector) PW_INLINE_LAMBDA {
    constexpr int kVectors = decltype(batch)::value;
    float* own = out + first_vector * kLanes;
    F32 sums[kVectors];
    PW_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] = load<F32>(own + j * kLanes) * kept;
    for (int64_t i = 0; i < count; ++i) {
      const uint16_t* row = values.halves + (first + i) * values.stride + first_vector * kLanes;
      PW_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] =
          fma(widen(load<Halves>(row + j * kLanes)), splat(weights[i]), sums[j]);
    }
    PW_UNROLL for (int j = 0; j < kVectors; ++j) store(own + j * kLanes, sums[j]);
  });
}

// A few queries take turns with each block, so the cache is streamed once.
void attend_few(Queries& a, int32_t begin, int32_t end, float* scores) {
  constexpr int kBlock = 32;
  float peaks[kTileRows], totals[kTileRows];
  for (int query = 0; query < a.count; ++query) {
    peaks[query] = larger(a.sink[query], kLowestPeak);
    totals[query] = exponential(splat(a.sink[query] - peaks[query]))[0] + kLeastTotal;
    std::memset(a.out[query], 0, a.values.size * sizeof(float));
  }
  for (int32_t block = begin; block < end; block += kBlock) {
    for (int query = 0; query < a.count; ++query) {
      const int64_t first = larger(block, a.first[query]), count = smaller(block + kBlock, a.last[query]) - first;
      if (count <= 0) continue;
      score_keys(a, a.q[query], first, count, query == 0, scores);
      const float top = larger(peaks[query], peak(scores, count)), kept = exponential(splat(peaks[query] - top))[0];
      totals[query] = totals[query] * kept + exponentials(scores, top, 1, count, scores);
      peaks[query] = top;
      weigh(scores, 1, a.values.scales + first, 0, count, scores);
      add_values(a.values, first, count, scores, kept, a.out[query]);
    }
  }
  for (int query = 0; query < a.count; ++query) {
    weigh(a.out[query], 1 / totals[query], nullptr, 0, a.values.size, a.out[query]);
    a.log_total[query] = peaks[query] + __builtin_logf(totals[query]);
  }
}

PW_INLINE void widen_rows(const CachedRows rows, int64_t first, int64_t count, float* result) {
  for (int64_t row = first; row < first + count; ++row, result += rows.size) {
    const uint16_t* halves = rows.halves + row * rows.stride;
    const F32 scale = splat(rows.scales[row]);
    prefetch_row(rows, row + 8);
    int at = 0;
#pragma GCC unroll 4
    for (; at + kLanes <= rows.size; at += kLanes) store(result + at, widen(load<Halves>(halves + at)) * scale);
    for (; at < rows.size; ++at) result[at] = widen(Halves{} + halves[at])[0] * scale[0];
  }
}

// Up to 16 queries, one to a lane. Both products are then the weights' float GEMM, and the softmax crosses no lanes.
void attend_many(Queries& a, int32_t begin, int32_t end, float* scratch) {
  const int key_size = a.keys.size, value_size = a.values.size;
  float *queries = scratch, *results = queries + key_size * kTileRows, *scores = results + value_size * kTileRows;
  float* rows = scores + kKeysAtOnce * kTileRows;
  std::memset(queries, 0, (key_size + value_size) * kTileRows * sizeof(float));
  int32_t first[kTileRows] = {}, last[kTileRows] = {};
  float peaks[kTileRows] = {}, totals[kTileRows] = {};
  const float scale = a.scale;
  int64_t latest_first = a.masked, earliest_last = end;
  for (int lane = 0; lane < a.count; ++lane) {
    latest_first = larger<int64_t>(latest_first, a.first[lane]);
    earliest_last = smaller<int64_t>(earliest_last, a.last[lane]);
    first[lane] = a.first[lane], last[lane] = a.last[lane], peaks[lane] = larger(a.sink[lane], kLowestPeak);
    totals[lane] = exponential(splat(a.sink[lane] - peaks[lane]))[0] + kLeastTotal;
    const float* q = a.q[lane];
    for (int d = 0; d < key_size; ++d) queries[d * kTileRows + lane] = q[d];
  }

  for (int32_t block = begin; block < end; block += kKeysAtOnce) {
    const int count = smaller(kKeysAtOnce, end - block);
    widen_rows(a.keys, block, count, rows);
    std::memset(scores, 0, count * kTileRows * sizeof(float));
    strided_gemm(queries, key_size, rows, key_size, 1, count, scores);
    for (int lane = 0; lane < kTileRows; lane += kLanes) {
      const I32 from = load<I32>(first + lane), to = load<I32>(last + lane);
      F32* column = reinterpret_cast<F32*>(scores + lane);
      const F32 before = load<F32>(peaks + lane);
      F32 top = before, total{};
      // Most blocks are seen whole by every query.
      const bool is_plain = !a.softcap && block >= latest_first && block + count <= earliest_last;
      for (int i = 0; is_plain && i < count; ++i) top = larger(top, column[i * kSlices] *= scale);
      for (int32_t i = 0, key = block; !is_plain && i < count; ++i, ++key) {
        const I32 seen = (from <= key) & (to > (is_hidden(a, key) ? INT32_MAX : key));
        top = larger(top, column[i * kSlices] = seen ? logits(a, column[i * kSlices]) : splat(-kInfinity));
      }
      for (int i = 0; i < count; ++i) total += column[i * kSlices] = exponential(column[i * kSlices] - top);
      const F32 kept = exponential(before - top);
      store(peaks + lane, top);
      store(totals + lane, fma(load<F32>(totals + lane), kept, total));
      if (reduce(to_float(top != before), Add{})) {
        for (int d = 0; d < value_size; ++d) reinterpret_cast<F32*>(results + lane)[d * kSlices] *= kept;
      }
    }
    widen_rows(a.values, block, count, rows);
    strided_gemm(scores, count, rows, 1, value_size, value_size, results);
  }
  for (int lane = 0; lane < a.count; ++lane) {
    const float inverse = 1 / totals[lane];
    float* out = a.out[lane];
    for (int d = 0; d < value_size; ++d) out[d] = results[d * kTileRows + lane] * inverse;
    a.log_total[lane] = peaks[lane] + __builtin_logf(totals[lane]);
  }
}

void attend(Queries& a, float* scratch) {
  int32_t begin = INT32_MAX, end = 0;
  for (int query = 0; query < a.count; ++query)
    begin = smaller(begin, a.first[query]), end = larger(end, a.last[query]);
  const bool is_few = a.count <= 8 && a.keys.size % kLanes == 0 && a.values.size % kLanes == 0;
  (is_few ? attend_few : attend_many)(a, begin, end, scratch);
}

}  // namespace
}  // namespace packweight
