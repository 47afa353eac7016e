// The loops of mixers whose state has a fixed size.
#pragma once

#include "loops/layers.h"

namespace packweight {
namespace {

void convolve(const float* weights, const float* bias, int taps, int64_t channels, float* history,
              int64_t history_stride, float* x, int64_t x_stride, int64_t tokens) {
  for (int64_t token = 0; token < tokens; ++token, x += x_stride) {
    each_vector(channels, [&](auto read, auto write) {
      F32 later = read(x), sum = fma(later, read(weights + (taps - 1) * channels), read(bias));
      for (int tap = taps - 2; tap >= 0; --tap) {
        const F32 earlier = read(history + tap * history_stride);
        sum = fma(earlier, read(weights + tap * channels), sum);
        write(history + tap * history_stride, std::exchange(later, earlier));
      }
      write(x, sum);
    });
  }
}

constexpr int kStateVectors = kStateColumns / kLanes;

// One pass over S writes a token's change, and reads the result with the next token's key and query.
template <bool Writes, bool Reads>
PW_INLINE void pass_over_state(const Recurrence& r, int64_t read_at, F32* __restrict change, F32* __restrict out) {
  constexpr int kAhead = 16;
  const float *q = r.queries + read_at, *k = r.keys + read_at, *written = k - (Writes ? r.stride : 0);
  const float decay = Writes ? r.decays[read_at - r.stride] : 1;
  F32* state = reinterpret_cast<F32*>(r.state);
  F32 known[kStateVectors] = {}, sums[kStateVectors] = {};
  for (int row = 0, rows = r.key_size; row < rows; ++row, state += kStateVectors) {
    if (!Writes)
      __builtin_prefetch(state + kAhead * kStateVectors, 1),
          __builtin_prefetch(state + kAhead * kStateVectors + kStateVectors / 2, 1);
    const F32 old_key = splat(written[row]), key = Reads ? splat(k[row]) : F32{}, query = Reads ? splat(q[row]) : F32{};
    PW_UNROLL for (int j = 0; j < kStateVectors; ++j) {
      F32 value = load<F32>(state + j);
      if (Writes) store(state + j, value = fma(change[j], old_key, value * decay));
      if (Reads) known[j] = fma(value, key, known[j]), sums[j] = fma(value, query, sums[j]);
    }
  }
  PW_UNROLL for (int j = 0; j < kStateVectors; ++j) change[j] = known[j], out[j] = sums[j];
}

// The result needs no second reading: S'^T q = decay * S^T q + (k . q) * change.
void recur(const Recurrence& r) {
  F32 change[kStateVectors] = {}, out[kStateVectors];
  for (int64_t token = 0, at = 0; token < r.tokens; ++token, at += r.stride) {
    const int64_t later = at + 2 * r.stride;
    for (int i = 0; i < r.key_size; i += 16)
      __builtin_prefetch(r.queries + later + i), __builtin_prefetch(r.keys + later + i);
    for (const float* each : {r.values, r.values + 16, r.decays, r.rates}) __builtin_prefetch(each + later);
    token ? pass_over_state<true, true>(r, at, change, out) : pass_over_state<false, true>(r, at, change, out);
    const float *q = r.queries + at, *k = r.keys + at, decay = r.decays[at], rate = r.rates[at];
    F32 values[kStateVectors] = {}, overlaps{};
    each_vector(r.key_size, [&](auto read, auto) { overlaps = fma(read(q), read(k), overlaps); });
    const F32 overlap = splat(reduce(overlaps, Add{}));
    const auto copy = [&](void* to, const void* from) {  // a copy of a known size is a few moves
      r.columns == kStateColumns ? std::memcpy(to, from, sizeof out) : std::memcpy(to, from, r.columns * sizeof(float));
    };
    copy(values, r.values + at);
    PW_UNROLL for (int j = 0; j < kStateVectors; ++j) {
      change[j] = (r.delta_rule ? values[j] - change[j] * decay : values[j]) * rate;
      out[j] = fma(change[j], overlap, out[j] * decay);
    }
    copy(r.out + token * r.out_stride, out);
  }
  pass_over_state<true, false>(r, r.tokens * r.stride, change, out);
}

}  // namespace
}  // namespace packweight
