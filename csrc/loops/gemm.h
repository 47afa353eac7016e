// Many tokens times a panel. These loops know nothing of formats, and should run at the multipliers' peak.
#pragma once

#include "loops/float_gemm.h"
#include "loops/panels.h"

namespace packweight {
namespace {

template <int Group, bool FullBytes, bool Zero, bool Offset, int Tokens>
__attribute__((noinline)) void integer_batch(const PanelGroup<Group>* panel, int64_t groups, const uint8_t* x,
                                             int64_t x_stride, F32* __restrict sums, Upcoming each_group) {
  for (const PanelGroup<Group>* end = panel + groups; panel < end; ++panel, x += sizeof(RoundedGroup<Group>)) {
    for (int64_t at = 0; at < each_group.count; at += 64) __builtin_prefetch(each_group.bytes + at, 0, 2);
    each_group.bytes += each_group.count;
    const auto token = [&](int t) -> auto& { return *reinterpret_cast<const RoundedGroup<Group>*>(x + t * x_stride); };
    GroupSum<FullBytes> partial[Tokens][kSlices];
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) partial[t][slice].start(token(t).scaling, Zero);
    }
    PW_UNROLL for (int i = 0; i < Group / 4; ++i) {
      PW_UNROLL for (int t = 0; t < Tokens; ++t) {
        const U32 four = splat(token(t).codes[i]);
        PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) partial[t][slice].add(panel->codes[i][slice], four);
      }
    }
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      const GroupScale& scaling = token(t).scaling;
      PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        F32 sum = fma(partial[t][slice].value(), panel->scale[slice] * scaling.scale, sums[t * kSlices + slice]);
        if constexpr (Offset) sum = fma(panel->offset[slice], splat(scaling.sum), sum);
        sums[t * kSlices + slice] = sum;
      }
    }
  }
}

template <int Group, bool FullBytes, bool Zero, bool Offset>
void integer_gemm(const void* panel, int64_t columns, const uint8_t* x, int64_t x_stride, int64_t tokens, float* sums,
                  Upcoming upcoming) {
  // With few tokens memory is as slow as the products, and a burst of prefetches would stall them.
  const int64_t groups = columns / Group, share = upcoming.count ? ceil_div(upcoming.count, tokens * groups) : 0;
  in_batches<kIntegerTokens>(0, tokens, [&](auto count, int64_t first) {
    const int64_t asked = first * groups * share;
    const Upcoming each_group = asked < upcoming.count ? Upcoming{upcoming.bytes + asked, count * share} : Upcoming{};
    integer_batch<Group, FullBytes, Zero, Offset, count>(static_cast<const PanelGroup<Group>*>(panel), groups,
                                                         x + first * x_stride, x_stride,
                                                         reinterpret_cast<F32*>(sums) + first * kSlices, each_group);
  });
}

void float_gemm(const float* panel, int64_t depth, const float* x, int64_t x_stride, int64_t tokens, float* sums) {
  strided_gemm(panel, depth, x, x_stride, 1, tokens, sums);
}

}  // namespace
}  // namespace packweight
