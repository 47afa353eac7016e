// Eight sizes at each of several scales, whose nearest points in an IQ2 or IQ3 grid are wanted. Point g costs the sum
// of g * (weight * g + pull), in 16-bit integers.
#pragma once

#include "encoders/lanes.h"

namespace packweight::ENCODER_ISA {

inline constexpr int kScalesAtOnce = 4;

template <int Dimensions>
struct GridQuery {
  static constexpr int kVectors = kLanes / Dimensions;
  using Found = int[kScalesAtOnce][kVectors];

  // Each even lane holds the next one too, in its upper half.
  int32_t weights[kLanes], pulls[kScalesAtOnce][kLanes];

  // `largest` is the grid's largest size.
  GridQuery(const Floats (&sizes)[kScalesAtOnce], Floats exact_weights, float largest) {
    const float most = 32767 / (2 * kAbove * largest) - 1;
    const Floats whole =
        round_within(exact_weights * (most / across<Dimensions>(exact_weights, kGreater)), 1, most + 1);
    in_pairs(whole, weights);
    for (int k = 0; k < kScalesAtOnce; ++k) {
      const Floats within = min(max(sizes[k], splat(kBelow * largest)), splat(kAbove * largest));
      in_pairs(round_within(-2 * whole * within, -32767, 32767), pulls[k]);
    }
  }

 private:
  static constexpr float kBelow = -0.85f, kAbove = 1.4f;  // sizes beyond them pull no harder, or they would overflow

  static void in_pairs(Floats whole, int32_t (&pairs)[kLanes]) {
    const Ints numbers = to_ints(whole), paired = swapped<1>(numbers) * 65536 + (numbers & 0xffff);
    __builtin_memcpy(pairs, &paired, sizeof pairs);
  }
};

}  // namespace packweight::ENCODER_ISA
