// Rounding with feedback, for IQ2 and IQ3, eight values at a time.
#pragma once

#include "encoders/feedback.h"
#include "encoders/grid_cells.h"
#include "encoders/grid_sweep.h"
#include "encoders/lattice_search.h"

namespace packweight::ENCODER_ISA {

template <Lattice L>
struct LatticeFeedback : LatticeBlock<L> {
  using Block = LatticeBlock<L>;
  using Block::d, Block::kGroups, Block::kVectors, Block::points, Block::scales, Block::signs;

  explicit LatticeFeedback(const Panel& panel) : panel_(panel), grid_(grid_of(panel)), values_(panel) {
    float largest = 0;
    for (int group = 0; group < kGroups; ++group) largest = max(splat(likely_scale(group)), splat(largest))[0];
    if (largest > 1e12f) throw_scale_overflow();
    d = round_to_half(largest / kLargestLikelyMultiple / L.unit);
    for (int group = 0; group < kGroups; ++group) {
      const float middle = likely_scale(group) / (2 * d * L.unit);
      const int first = within_scales(middle - kScalesAtOnce / 2);
      Rounding best = best_of(group, first);
      const auto also = [&](int next) {
        const Rounding other = best_of(group, next);
        if (other.cost < best.cost) best = other;
      };
      // A winner at either end hints at better scales beyond it.
      const int side = (best.scale == first + kScalesAtOnce - 1) - (best.scale == first);
      if (values_.has_heavy_column(group * L.group, L.group)) {
        for (int next = first - kScalesAtOnce; next > -kScalesAtOnce; next -= kScalesAtOnce) also(within_scales(next));
        for (int next = first + kScalesAtOnce; next < 16; next += kScalesAtOnce) also(within_scales(next));
      } else if (const int next = within_scales(first + side * kScalesAtOnce); next != first) {
        also(next);
      }
      scales[group] = uint8_t(best.scale);
      __builtin_memcpy(points + group * kVectors, best.points, sizeof best.points);
      __builtin_memcpy(signs + group * kSteps, best.signs, sizeof best.signs);
      values_.finish_group(group * L.group, best.misses, best.rounded);
    }
  }

 private:
  static constexpr int kSteps = L.group / kLanes;
  static constexpr float kLargestLikelyMultiple = 27;  // of 31, which leaves the largest group a choice
  using Grid = GridSweep<L.dimensions, L.points>;
  using Found = typename GridQuery<L.dimensions>::Found;

  struct Rounding {
    int scale;
    float cost, misses[L.group], rounded[L.group];
    uint16_t points[kVectors];
    uint8_t signs[kSteps];
  };

  const Panel& panel_;
  const Grid& grid_;
  Corrected values_;

  static const Grid& grid_of(const Panel& panel) {
    static const Grid grid(panel.grid);
    return grid;
  }

  static int within_scales(float first) { return int(round_within(splat(first), 0, 16 - kScalesAtOnce)[0]); }

  // From two estimates of the values' deviation. The grid ends near two of them, so the peak's counts more.
  float likely_scale(int group) const {
    Floats squares{}, weighted{}, total{}, peaks{};
    for (int at = group * L.group; at < (group + 1) * L.group; at += kLanes) {
      const Floats x = load(values_.at(at)), w = load(panel_.weights + at);
      squares += x * x, weighted += w * x * x, total += w, peaks = max(abs(x), peaks);
    }
    const float by_squares = __builtin_sqrtf((sum(squares) / L.group + sum(weighted) / sum(total)) / 2);
    const float by_peak = peak(peaks) / (L.group == 32 ? 2.35f : 2.08f);
    return (0.31f * by_squares + 0.73f * by_peak) / L.typical;
  }

  // The signs to store, as 1 or -1. Where their number must be even, the cheapest one is wrong.
  static Floats signs_for(Floats x, Floats weights, float step) {
    Floats signs = x < 0 ? splat(-1) : splat(1);
    if constexpr (L.even_signs) {
      const Ints is_odd = (across(x < 0, kPlus) & 1) != 0;
      const Floats costs = weights * abs(x) * (abs(x) + step * L.typical);
      signs = is_odd & (kLaneNumbers == first_least(costs)) ? -signs : signs;
    }
    return signs;
  }

  void find_nearest(const Floats (&sizes)[kScalesAtOnce], Floats weights, Found& found) const {
    const GridQuery<L.dimensions> query(sizes, weights, grid_.largest);
    if constexpr (L.dimensions == GridCells<L.points>::kDimensions) {
      static const GridCells<L.points> cells(panel_.grid);
      if (cells.suits(weights)) return cells.nearest(sizes, query, found);
    }
    grid_.nearest(query, found);
  }

  // Among the scales from `first` on.
  Rounding best_of(int group, int first) const {
    const int start = group * L.group;
    Rounding tried[kScalesAtOnce];
    Floats wanted[kScalesAtOnce][kSteps], costs[kScalesAtOnce] = {};
    for (auto& own : wanted) __builtin_memcpy(own, values_.at(start), sizeof own);
    for (int step = 0, at = start; step < kSteps; ++step, at += kLanes) {
      const Floats weights = load(panel_.weights + at);
      Floats signs[kScalesAtOnce], sizes[kScalesAtOnce];
      const auto scale = [&](int k) { return d * L.unit * (2 * (first + k) + 1); };
      for (int k = 0; k < kScalesAtOnce; ++k) {
        signs[k] = signs_for(wanted[k][step], weights, scale(k));
        sizes[k] = wanted[k][step] * signs[k] / scale(k);
      }
      Found found;
      find_nearest(sizes, weights, found);
      for (int k = 0; k < kScalesAtOnce; ++k) {
        const Floats rounded = grid_.at(found[k]) * signs[k] * scale(k);
        store(tried[k].rounded + step * kLanes, rounded);
        store(tried[k].misses + step * kLanes, wanted[k][step] - rounded);
        for (int i = 0; i < Grid::kVectors; ++i) tried[k].points[step * Grid::kVectors + i] = uint16_t(found[k][i]);
        tried[k].signs[step] =
            uint8_t(across((signs[k] < 0) & 1 << kLaneNumbers, kPlus)[0] & (L.even_signs ? 127 : 255));
        wanted[k][step] = Floats{};
      }
      for (int later = step; later < kSteps; ++later) {
        Floats moved[kScalesAtOnce];
        for (int k = 0; k < kScalesAtOnce; ++k) moved[k] = wanted[k][later];
        for (int i = 0; i < kLanes; ++i) {
          const Floats shares = load(values_.spread(at + i, start + later * kLanes));
          for (int k = 0; k < kScalesAtOnce; ++k) moved[k] -= tried[k].misses[step * kLanes + i] * shares;
        }
        for (int k = 0; k < kScalesAtOnce; ++k) wanted[k][later] = moved[k];
      }
      for (int k = 0; k < kScalesAtOnce; ++k) costs[k] += wanted[k][step] * wanted[k][step];
    }
    int best = 0;
    for (int k = 0; k < kScalesAtOnce; ++k) {
      tried[k].scale = first + k, tried[k].cost = sum(costs[k]);
      best = tried[k].cost < tried[best].cost ? k : best;
    }
    return tried[best];
  }
};

template <Lattice L>
LatticeBlock<L> lattice_block(const Panel& panel) {
  if (panel.spread) return LatticeFeedback<L>(panel);
  return LatticeSearch<L>(panel);
}

}  // namespace packweight::ENCODER_ISA
