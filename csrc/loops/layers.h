// Loops over rows of floats: norms, activations, and the like.
#pragma once

#include "layer_kernels.h"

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

PW_INLINE F32 capped(F32 x, float cap) { return times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap; }

// Calls body(read, write) for each vector of `count` values. The last one is padded with `padding`.
PW_INLINE void each_vector(int64_t count, auto body, float padding = 0) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    body([&](const float* x) { return load<F32>(x + at); }, [&](float* y, F32 values) { store(y + at, values); });
  }
  if (at == count) return;
  const auto read = [&](const float* x) {
    F32 values = splat(padding);
    std::memcpy(&values, x + at, (count - at) * sizeof(float));
    return values;
  };
  body(read, [&](float* y, F32 values) { std::memcpy(y + at, &values, (count - at) * sizeof(float)); });
}

float sum_squares(const float* x, int64_t count) {
  F32 even{}, odd{};  // two chains, for the latency of an FMA
  each_vector(count, [&](auto read, auto) { even = std::exchange(odd, fma(read(x), read(x), even)); });
  return reduce(even + odd, Add{});
}

void weigh(const float* x, float factor, const float* weight, float offset, int64_t count, float* result) {
  if (!weight) return each_vector(count, [&](auto read, auto write) { write(result, read(x) * factor); });
  each_vector(count, [&](auto read, auto write) { write(result, read(x) * factor * (read(weight) + offset)); });
}

void add_scaled(const float* x, float factor, int64_t count, float* sums) {
  each_vector(count, [&](auto read, auto write) { write(sums, fma(read(x), splat(factor), read(sums))); });
}

void gate(Gating gating, const float* gate, const float* up, int64_t count, float* result) {
  const auto each = [&](auto combine) {
    each_vector(count, [&](auto read, auto write) { write(result, combine(read(gate), up ? read(up) : splat(1.0f))); });
  };
  switch (gating.activation) {
    case Activation::silu: return each([](F32 g, F32 u) { return times_sigmoid(g * u, g); });
    case Activation::sigmoid: return each([](F32 g, F32 u) { return times_sigmoid(u, g); });
    case Activation::gelu_tanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
      return each([](F32 g, F32 u) { return times_sigmoid(g * u, 1.59576912f * g * (1 + 0.044715f * g * g)); });
    case Activation::clamped_swiglu:
      return each([alpha = gating.alpha, limit = gating.limit](F32 g, F32 u) {
        g = smaller(splat(limit), g);
        return times_sigmoid(g * (larger(splat(-limit), smaller(splat(limit), u)) + 1), alpha * g);
      });
  }
}

void soft_cap(float* x, float cap, int64_t count) {
  each_vector(count, [&](auto read, auto write) { write(x, capped(read(x), cap)); });
}

float peak(const float* x, int64_t count) {
  F32 peaks = splat(-kInfinity);
  I32 invalid{};
  each_vector(
      count, [&](auto read, auto) { peaks = larger(peaks, read(x)), invalid |= read(x) != read(x); }, -kInfinity);
  return reduce(to_float(invalid), Add{}) ? __builtin_nanf("") : reduce(peaks, Larger{});
}

float exponentials(const float* x, float peak, float factor, int64_t count, float* result) {
  F32 sums{};
  const auto one = [&](auto read, auto write) {
    const F32 values = exponential((read(x) - peak) * factor);
    write(result, values);
    sums += values;
  };
  each_vector(count, one, -kInfinity);
  return reduce(sums, Add{});
}

void dots(const float* rows, int64_t stride, int64_t columns, const float* x, float* sums) {
  constexpr int kAhead = 128;
  for (int first = 0; first < kTileRows; first += kLanes, rows += kLanes * stride) {
    F32 products[kLanes] = {};
    for (int64_t column = 0; column < columns; column += 16) {
      PW_UNROLL for (int i = 0; i < kLanes; ++i) {
        // Short rows follow each other in memory, and long ones are streams of their own.
        const float* row = rows + i * stride + column;
        __builtin_prefetch(row + (columns < kAhead ? 2 * kTileRows * stride : kAhead), 0, 1);
        PW_UNROLL for (int at = 0; at < 16; at += kLanes) products[i] =
            fma(load<F32>(row + at), load<F32>(x + column + at), products[i]);
      }
    }
    store(sums + first, fold<kLanes>(products, Add{}));
  }
}

}  // namespace
}  // namespace packweight
