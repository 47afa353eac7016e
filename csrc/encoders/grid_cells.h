// Finds nearest points of an IQ3 grid among the few around a vector's cell. With like weights, that all but never
// misses, and takes a fraction of a sweep's time.
#pragma once

#include "encoders/grid_query.h"

namespace packweight::ENCODER_ISA {

template <int Points>
class GridCells {
 public:
  static constexpr int kDimensions = 4;
  using Query = GridQuery<kDimensions>;

  // `grid` is [kDimensions][Points], with kSide sizes that are about evenly spaced.
  explicit GridCells(const float* grid) {
    float smallest = grid[0], largest = grid[0];
    for (int i = 0; i < kDimensions * Points; ++i)
      smallest = kLesser(grid[i], smallest), largest = kGreater(grid[i], largest);
    width_ = (smallest + largest) / kSide;
    for (int cell = 0; cell < kCells; ++cell) fill(cell, grid);
  }

  // Whether the weights are alike enough within each of the two vectors.
  static bool suits(Floats weights) {
    const Ints is_uneven = across<kDimensions>(weights, kGreater) > kMostUneven * across<kDimensions>(weights, kLesser);
    return !(is_uneven[0] | is_uneven[kDimensions]);
  }

  void nearest(const Floats (&sizes)[kScalesAtOnce], const Query& query, Query::Found& found) const {
    int32_t cells[kScalesAtOnce][kLanes];
    for (int k = 0; k < kScalesAtOnce; ++k) {
      const Ints places = to_ints(min(max(sizes[k] * (1 / width_), Floats{}), splat(kSide - 1)));
      const Ints own = across<kDimensions>(places << (kLaneNumbers & 3) * kSideBits, kPlus);
      __builtin_memcpy(cells[k], &own, sizeof own);
    }
    for (int k = 0; k < kScalesAtOnce; ++k) {
      for (int vector = 0, first = 0; vector < Query::kVectors; ++vector, first += kDimensions) {
        const auto ranks = [&](int half) {
          Ints costs{};
          for (int pair = 0, at = first; pair < 2; ++pair, at += 2) {
            const Ints points = sizes_[cells[k][first]][half] >> 8 * pair & 0x00ff00ff;
            costs += dot_halves(points, Ints(Halves(points) * Halves(Ints{} + query.weights[at]) +
                                             Halves(Ints{} + query.pulls[k][at])));
          }
          return costs * kCandidates + (kLaneNumbers + half * kLanes);
        };
        found[k][vector] =
            numbers_[cells[k][first]][across(kLesser(ranks(0), ranks(1)), kLesser)[0] & (kCandidates - 1)];
      }
    }
  }

 private:
  using Halves = int16_t __attribute__((vector_size(sizeof(Ints))));
  static constexpr int kSideBits = 3, kSide = 1 << kSideBits, kCells = 1 << kDimensions * kSideBits,
                       kCandidates = 2 * kLanes;
  static constexpr float kMostUneven = 10;

  void fill(int cell, const float* grid) {
    float distances[Points] = {};
    for (int i = 0, rest = cell; i < kDimensions; ++i, rest /= kSide) {
      for (int point = 0; point < Points; ++point) {
        const float miss = grid[i * Points + point] - (rest % kSide + 0.5f) * width_;
        distances[point] += miss * miss;
      }
    }
    for (int place = 0; place < kCandidates; ++place) {
      int nearest = 0;
      for (int point = 1; point < Points; ++point) nearest = distances[point] < distances[nearest] ? point : nearest;
      distances[nearest] = __builtin_inff();
      numbers_[cell][place] = uint16_t(nearest);
      for (int i = 0; i < kDimensions; ++i)
        sizes_[cell][place / kLanes][place % kLanes] |= int(grid[i * Points + nearest]) << (i / 2 * 8 + i % 2 * 16);
    }
  }

  float width_;
  Ints sizes_[kCells][2] = {};  // of each cell's points, a byte for each of dimensions 0, 2, 1 and 3
  uint16_t numbers_[kCells][kCandidates];
};

}  // namespace packweight::ENCODER_ISA
