// Finds nearest points of an IQ2 or IQ3 grid in 16-bit integers, with each point's number in the low bits of its cost.
#pragma once

#include "encoders/lanes.h"

namespace packweight::ENCODER_ISA {

inline constexpr int kNumberBits = 7, kScalesAtOnce = 4;

template <int Dimensions, int Points>
class GridSweep {
 public:
  static constexpr int kPairs = Dimensions / 2, kBatches = Points / kLanes;
  static_assert(kBatches <= 1 << kNumberBits);

  // `grid` is [Dimensions][Points].
  explicit GridSweep(const float* grid) {
    for (int i = 0; i < Dimensions; ++i) {
      for (int point = 0; point < Points; ++point) {
        const int size = int(grid[i * Points + point]);
        sizes_[point / kLanes][i / 2][point % kLanes] |= size << (kNumberBits + i % 2 * 16);
        squares_[point / kLanes][i / 2][point % kLanes] |= size * size << i % 2 * 16;
        points[point][i] = float(size);
        largest = points[point][i] > largest ? points[point][i] : largest;
      }
    }
  }

  // For the lanes from `first` on of each vector of sizes.
  void nearest(const Floats (&sizes)[kScalesAtOnce], Floats weights, int first, int (&found)[kScalesAtOnce]) const {
    float heaviest = 0;
    for (int i = first; i < first + Dimensions; ++i) heaviest = weights[i] > heaviest ? weights[i] : heaviest;
    const float most = 32767 / (2 * kBeyond * largest) - 1;
    const Floats whole_weights = round_within(weights * (most / heaviest), 1, most + 1);
    Ints paired_weights[kPairs], pulls[kScalesAtOnce][kPairs], least[kScalesAtOnce];
    in_pairs(whole_weights, first, paired_weights);
    for (int k = 0; k < kScalesAtOnce; ++k) {
      const Floats within = min(max(sizes[k], splat(-largest)), splat(kBeyond * largest));
      in_pairs(round_within(-2 * whole_weights * within, -32767, 32767), first, pulls[k]);
      least[k] = Ints{} + INT32_MAX;
    }
    for (int batch = 0; batch < kBatches; ++batch) {
      Ints own{};
      for (int pair = 0; pair < kPairs; ++pair) own += dot_halves(squares_[batch][pair], paired_weights[pair]);
      own = (own << kNumberBits) + batch;
      for (int k = 0; k < kScalesAtOnce; ++k) {
        Ints cost = own;
        for (int pair = 0; pair < kPairs; ++pair) cost += dot_halves(sizes_[batch][pair], pulls[k][pair]);
        least[k] = cost < least[k] ? cost : least[k];
      }
    }
    for (int k = 0; k < kScalesAtOnce; ++k) {
      int64_t best = INT64_MAX;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t numbered = int64_t{least[k][lane]} * kLanes + lane;
        best = numbered < best ? numbered : best;
      }
      found[k] = int(best & ((kLanes << kNumberBits) - 1));
    }
  }

  float points[Points][Dimensions] = {}, largest = 0;

 private:
  static constexpr float kBeyond = 1.4f;  // larger sizes pull no harder

  static void in_pairs(Floats whole, int first, Ints (&pairs)[kPairs]) {
    const Ints numbers = to_ints(whole);
    for (int pair = 0; pair < kPairs; ++pair)
      pairs[pair] = Ints{} + (numbers[first + 2 * pair + 1] * 65536 + (numbers[first + 2 * pair] & 0xffff));
  }

  Ints sizes_[kBatches][kPairs] = {}, squares_[kBatches][kPairs] = {};
};

}  // namespace packweight::ENCODER_ISA
