// Tokens times a panel of floats, for weights and for attention alike.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

// Calls run(count, first) for batches of Most tokens and then for the rest, with count as a compile-time constant.
template <int Most>
PW_INLINE void in_batches(int64_t first, int64_t tokens, auto run) {
  for (; tokens - first >= Most; first += Most) run(std::integral_constant<int, Most>{}, first);
  if constexpr (Most > 1) in_batches<Most == 6 ? 4 : Most / 2>(first, tokens, run);
}

// sums[token] += panel[k] * x[token * token_stride + k * depth_stride], for k below depth.
// Inlined, it would lose some of its sums' registers to its caller.
template <int Tokens>
__attribute__((noinline)) void float_batch(const F32* panel, int64_t depth, const float* x, int64_t token_stride,
                                           int64_t depth_stride, F32* sums) {
  constexpr int kChains = Tokens * kSlices > 4 ? 1 : 4 / Tokens;  // few tokens alone cannot hide the latency of an FMA
  F32 totals[kChains][Tokens][kSlices] = {};
  const auto step = [&](int64_t k, int chain) PW_INLINE_LAMBDA {
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      const F32 value = splat(x[t * token_stride + k * depth_stride]);
      PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        totals[chain][t][slice] = fma(panel[k * kSlices + slice], value, totals[chain][t][slice]);
      }
    }
  };
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    PW_UNROLL for (int i = 0; i < 4; ++i) step(k + i, i % kChains);
  }
  for (; k < depth; ++k) step(k, 0);
  PW_UNROLL for (int chain = 0; chain < kChains; ++chain) {
    PW_UNROLL for (int i = 0; i < Tokens * kSlices; ++i) sums[i] += totals[chain][i / kSlices][i % kSlices];
  }
}

PW_INLINE void strided_gemm(const float* panel, int64_t depth, const float* x, int64_t token_stride,
                            int64_t depth_stride, int64_t tokens, float* sums) {
  in_batches<kFloatTokens>(0, tokens, [&](auto count, int64_t first) PW_INLINE_LAMBDA {
    float_batch<count>(reinterpret_cast<const F32*>(panel), depth, x + first * token_stride, token_stride, depth_stride,
                       reinterpret_cast<F32*>(sums) + first * kSlices);
  });
}

}  // namespace
}  // namespace packweight
