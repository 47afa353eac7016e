// Finds nearest points among all of an IQ2 or IQ3 grid, with each point's number in the low bits of its cost.
#pragma once

#include "encoders/grid_query.h"

namespace packweight::ENCODER_ISA {

inline constexpr int kNumberBits = 7;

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
        points_[point][i] = float(size);
        largest = points_[point][i] > largest ? points_[point][i] : largest;
      }
    }
  }

  using Query = GridQuery<Dimensions>;
  static constexpr int kVectors = Query::kVectors;

  void nearest(const Query& query, typename Query::Found& found) const {
    for (int vector = 0, first = 0; vector < kVectors; ++vector, first += Dimensions) {
      Ints least[kScalesAtOnce];
      for (Ints& each : least) each = Ints{} + INT32_MAX;
      for (int batch = 0; batch < kBatches; ++batch) {
        const Ints own = (dot(squares_[batch], query.weights + first) << kNumberBits) + batch;
#pragma GCC unroll 4
        for (int k = 0; k < kScalesAtOnce; ++k)
          least[k] = kLesser(own + dot(sizes_[batch], query.pulls[k] + first), least[k]);
      }
#pragma GCC unroll 4
      for (int k = 0; k < kScalesAtOnce; ++k) {
        const int batch = across(least[k], kLesser)[0] & ((1 << kNumberBits) - 1);
        found[k][vector] = batch * kLanes + first_least(least[k])[0];
      }
    }
  }

  Floats at(const int (&found)[kVectors]) const {
    if constexpr (kVectors == 1) {
      return load(points_[found[0]]);
    } else {
      return __builtin_shufflevector(load(points_[found[0]]), load(points_[found[1]]), 0, 1, 2, 3, 8, 9, 10, 11);
    }
  }

  float largest = 0;

 private:
  static Ints dot(const Ints (&table)[kPairs], const int32_t* pairs) {
    Ints total{};
#pragma GCC unroll 4
    for (int pair = 0; pair < kPairs; ++pair) total += dot_halves(table[pair], Ints{} + pairs[2 * pair]);
    return total;
  }

  Ints sizes_[kBatches][kPairs] = {}, squares_[kBatches][kPairs] = {};
  float points_[Points][kLanes] = {};
};

}  // namespace packweight::ENCODER_ISA
