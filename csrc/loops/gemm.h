// Many tokens times a panel. These loops know nothing of formats, and should run at the multipliers' peak.
#pragma once

#include "loops/panels.h"

namespace packweight {
namespace {

// Calls run(count, first) for batches of Most tokens and then for the rest, with count as a compile-time constant.
template <int Most>
PW_INLINE void in_batches(int64_t first, int64_t tokens, auto run) {
  for (; tokens - first >= Most; first += Most) run(std::integral_constant<int, Most>{}, first);
  if constexpr (Most > 1) in_batches<Most == 6 ? 4 : Most / 2>(first, tokens, run);
}

template <int Group, bool FullBytes, bool Zero, bool Offset, int Tokens>
__attribute__((noinline)) void integer_batch(const PanelGroup<Group>* panel, int64_t groups, const uint8_t* x,
                                             int64_t x_stride, F32* __restrict sums) {
  for (const PanelGroup<Group>* end = panel + groups; panel < end; ++panel, x += sizeof(RoundedGroup<Group>)) {
    const auto token = [&](int t) -> auto& { return *reinterpret_cast<const RoundedGroup<Group>*>(x + t * x_stride); };
    GroupSum<FullBytes> partial[Tokens][kSlices];
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) partial[t][slice].start(token(t).facts, Zero);
    }
    PW_UNROLL for (int i = 0; i < Group / 4; ++i) {
      PW_UNROLL for (int t = 0; t < Tokens; ++t) {
        const U32 four = splat(token(t).codes[i]);
        PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) partial[t][slice].add(panel->codes[i][slice], four);
      }
    }
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      const GroupFacts& facts = token(t).facts;
      PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        F32 sum = fma(partial[t][slice].value(), panel->scale[slice] * facts.scale, sums[t * kSlices + slice]);
        if constexpr (Offset) sum = fma(panel->offset[slice], splat(facts.sum), sum);
        sums[t * kSlices + slice] = sum;
      }
    }
  }
}

template <int Group, bool FullBytes, bool Zero, bool Offset>
void integer_gemm(const void* panel, int64_t columns, const uint8_t* x, int64_t x_stride, int64_t tokens, float* sums,
                  Upcoming upcoming) {
  const int64_t bytes_per_token = ceil_div(upcoming.count, tokens);
  int64_t asked = 0;
  in_batches<kIntegerTokens>(0, tokens, [&](auto count, int64_t first) {
    for (; asked < (first + count) * bytes_per_token; asked += 64) __builtin_prefetch(upcoming.bytes + asked, 0, 2);
    integer_batch<Group, FullBytes, Zero, Offset, count>(static_cast<const PanelGroup<Group>*>(panel), columns / Group,
                                                         x + first * x_stride, x_stride,
                                                         reinterpret_cast<F32*>(sums) + first * kSlices);
  });
}

// sums[token] += panel[k] * x[token * token_stride + k * depth_stride], for k below depth.
template <int Tokens>
PW_INLINE void float_batch(const F32* panel, int64_t depth, const float* x, int64_t token_stride, int64_t depth_stride,
                           F32* sums) {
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

void float_gemm(const float* panel, int64_t depth, const float* x, int64_t x_stride, int64_t tokens, float* sums) {
  strided_gemm(panel, depth, x, x_stride, 1, tokens, sums);
}

}  // namespace
}  // namespace packweight
