// The parts of a decoder layer that are not products with weights.
#pragma once

#include "loops/activations.h"
#include "loops/gemm.h"

namespace packweight {
namespace {

constexpr float kInfinity = __builtin_inff();

// Within 3e-7 of e^x, and 0 below -87.
PW_INLINE F32 exponential(F32 x) {
  const F32 bounded = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const F32 shifted = fma(bounded, splat(1.44269504f), splat(0x1.8p23f)), power = shifted - 0x1.8p23f;
  const F32 rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), bounded));  // ln 2 in two parts
  F32 series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, rest, splat(term));
  return x < -87.0f ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

PW_INLINE F32 times_sigmoid(F32 value, F32 x) { return value / (1 + exponential(-x)); }

void rms_norm(const float* x, const float* weight, float weight_offset, float epsilon, int64_t count, float* result) {
  const int64_t whole = count / kLanes * kLanes;
  F32 squares{};
  for (int64_t i = 0; i < whole; i += kLanes) squares += load<F32>(x + i) * load<F32>(x + i);
  for (int64_t i = whole; i < count; ++i) squares[0] += x[i] * x[i];
  const float inverse = 1 / __builtin_sqrtf(reduce(squares, Add{}) / count + epsilon);
  for (int64_t i = 0; i < count; ++i) result[i] = x[i] * inverse * (weight[i] + weight_offset);
}

// `count` is a multiple of 16.
void gate(Activation activation, float alpha, float limit, float* gate, const float* up, int64_t count) {
  const auto each = [&](auto combine) {
    for (int64_t i = 0; i < count; i += kLanes) store<F32>(gate + i, combine(load<F32>(gate + i), load<F32>(up + i)));
  };
  switch (activation) {
    case Activation::silu: return each([](F32 g, F32 u) { return times_sigmoid(g * u, g); });
    case Activation::gelu_tanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
      return each([](F32 g, F32 u) { return times_sigmoid(g * u, 1.59576912f * g * (1 + 0.044715f * g * g)); });
    case Activation::clamped_swiglu:
      return each([&](F32 g, F32 u) {
        g = smaller(splat(limit), g);
        return times_sigmoid(g * (larger(splat(-limit), smaller(splat(limit), u)) + 1), alpha * g);
      });
  }
}

PW_INLINE F32 logits(const Attention& a, F32 products) {
  const F32 scaled = products * a.scale;
  return a.softcap ? times_sigmoid(splat(2 * a.softcap), scaled * (2 / a.softcap)) - a.softcap : scaled;
}

constexpr int kCacheAhead = 768;  // float16 values

// A query that sees nothing, as padding does, gets zeros.
constexpr float kLowestPeak = -1e30f, kLeastTotal = 1e-30f;

// One query, with a head's dimensions across the lanes. It streams the cache once.
void attend_one(const Attention& a, int query, float* scores) {
  const int size = a.head_size;
  const int64_t first = a.first[query], count = a.last[query] - first;
  const uint16_t *keys = a.keys + first * size, *values = a.values + first * size;
  const auto prefetch_row = [&](const uint16_t* row) {
    for (int d = 0; d < size; d += 32) __builtin_prefetch(row + d + kCacheAhead);
  };
  for (int64_t start = 0; start < count; start += kLanes) {
    F32 products[kLanes] = {};
    const uint16_t* rows[kLanes];
    PW_UNROLL for (int i = 0; i < kLanes; ++i) prefetch_row(rows[i] = keys + smaller(start + i, count - 1) * size);
    for (int d = 0; d < size; d += kLanes) {
      const F32 q = load<F32>(a.q[query] + d);
      PW_UNROLL for (int i = 0; i < kLanes; ++i) products[i] = fma(widen(load<Halves>(rows[i] + d)), q, products[i]);
    }
    store(scores + start, logits(a, fold<kLanes>(products, Add{})));
  }
  for (int64_t i = count; i < round_up(count, kLanes); ++i) scores[i] = -kInfinity;
  for (int64_t i = 0; a.visible && i < count; ++i) scores[i] = a.visible[first + i] ? scores[i] : -kInfinity;

  F32 peaks = splat(larger(a.sink[query], kLowestPeak)), totals{};
  for (int64_t i = 0; i < count; i += kLanes) peaks = larger(peaks, load<F32>(scores + i));
  const float peak = reduce(peaks, Larger{});
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 weights = exponential(load<F32>(scores + i) - peak);
    store(scores + i, weights);
    totals += weights;
  }
  const float inverse = 1 / (reduce(totals, Add{}) + exponential(splat(a.sink[query] - peak))[0] + kLeastTotal);

  in_batches<8>(0, size / kLanes, [&](auto batch, int64_t first_vector) {
    constexpr int kVectors = decltype(batch)::value;
    F32 sums[kVectors] = {};
    for (int64_t i = 0; i < count; ++i) {
      const uint16_t* row = values + i * size + first_vector * kLanes;
      PW_UNROLL for (int d = 0; d < kVectors * kLanes; d += 32) __builtin_prefetch(row + d + kCacheAhead);
      PW_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] =
          fma(widen(load<Halves>(row + j * kLanes)), splat(scores[i]), sums[j]);
    }
    PW_UNROLL for (int j = 0; j < kVectors; ++j) store(a.out[query] + (first_vector + j) * kLanes, sums[j] * inverse);
  });
}

// Up to 16 queries, one to a lane. Both products are then the weights' float GEMM, and the softmax crosses no lanes.
void attend_many(const Attention& a, float* scratch) {
  constexpr int kKeysAtOnce = 48;
  const int size = a.head_size;
  int32_t begin = a.first[0], end = a.last[0], first[kTileRows] = {}, last[kTileRows] = {};
  float *queries = scratch, *results = queries + size * kTileRows, *rows = results + size * kTileRows;
  float* scores = rows + kKeysAtOnce * size;
  std::memset(queries, 0, 2 * size * kTileRows * sizeof(float));
  for (int lane = 0; lane < a.queries; ++lane) {
    begin = smaller(begin, first[lane] = a.first[lane]);
    end = larger(end, last[lane] = a.last[lane]);
    for (int d = 0; d < size; ++d) queries[d * kTileRows + lane] = a.q[lane][d];
  }
  std::memset(scores, 0, int64_t(end - begin) * kTileRows * sizeof(float));
  for (int64_t key = begin; key < end; key += kKeysAtOnce) {
    const int64_t count = smaller<int64_t>(kKeysAtOnce, end - key);
    to_floats(a.keys + key * size, Float::f16, count * size, rows);
    float_gemm(queries, size, rows, size, count, scores + (key - begin) * kTileRows);
  }

  float inverses[kTileRows];
  for (int lane = 0; lane < kTileRows; lane += kLanes) {
    const I32 from = load<I32>(first + lane), to = load<I32>(last + lane);
    const F32 sink = load<F32>(a.sink + lane);
    F32* column = reinterpret_cast<F32*>(scores + lane);
    F32 peak = larger(sink, splat(kLowestPeak));
    for (int32_t key = begin; key < end; ++key) {
      F32& score = column[int64_t(key - begin) * kSlices];
      const I32 seen = (from <= key) & (to > (!a.visible || a.visible[key] ? key : INT32_MAX));
      score = seen ? logits(a, score) : splat(-kInfinity);
      peak = larger(peak, score);
    }
    F32 total = exponential(sink - peak) + kLeastTotal;
    for (int64_t key = 0; key < end - begin; ++key)
      total += column[key * kSlices] = exponential(column[key * kSlices] - peak);
    store(inverses + lane, 1 / total);
  }

  for (int64_t key = begin; key < end; key += kKeysAtOnce) {
    const int64_t count = smaller<int64_t>(kKeysAtOnce, end - key);
    to_floats(a.values + key * size, Float::f16, count * size, rows);
    strided_gemm(scores + (key - begin) * kTileRows, count, rows, 1, size, size, results);
  }
  for (int lane = 0; lane < a.queries; ++lane) {
    for (int d = 0; d < size; ++d) a.out[lane][d] = results[d * kTileRows + lane] * inverses[lane];
  }
}

void attend(const Attention& attention, float* scratch) {
  if (attention.queries > 4 || attention.head_size % kLanes) return attend_many(attention, scratch);
  for (int query = 0; query < attention.queries; ++query) attend_one(attention, query, scratch);
}

}  // namespace
}  // namespace packweight
