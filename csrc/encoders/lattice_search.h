// The search for IQ2 and IQ3, which store signs and, for each 8 or 4 magnitudes, one point of a grid.
//
// At scale s, the error of point g is sum(w x^2) - 2 s sum(w x g) + s^2 sum(w g^2). The sums do not depend on s, so
// one sweep over the grid, a point in each lane, finds the exactly nearest point for several scales at once.
#pragma once

#include "encoders/lanes.h"
#include "encoders/panel.h"

namespace packweight::ENCODER_ISA {

struct Lattice {
  int dimensions, points;
  int group;  // values for each 4-bit scale c, which stands for d * (2 c + 1) * unit
  float unit;
  bool even_signs;  // the eighth sign is implied: each 8 values have an even number of negatives
  float typical;    // the magnitude in the grid that a group's root mean square tends to land on
};

template <Lattice L>
struct LatticeBlock {
  static constexpr int kGroups = kPanelValues / L.group, kVectors = L.group / L.dimensions;

  float d = 0;
  uint8_t scales[kGroups]{}, signs[kPanelValues / 8]{};
  uint16_t points[kPanelValues / L.dimensions]{};
};

template <Lattice L>
struct LatticeSearch : LatticeBlock<L> {
  using Block = LatticeBlock<L>;
  using Block::d, Block::kGroups, Block::kVectors, Block::points, Block::scales, Block::signs;

  explicit LatticeSearch(const Panel& panel) : weights_(panel.weights), grid_(panel.grid) {
    float free[kGroups], largest = 0;
    for (int group = 0; group < kGroups; ++group) {
      const float size = root_mean_square(panel.values, group);
      for (int i = 0; i < L.group; i += 8) take_signs(panel.values, group * L.group + i, size);
      free[group] = search_scale(group, size / L.typical);
      largest = free[group] > largest ? free[group] : largest;
    }
    if (largest > 0) nest_scales(free, largest / 31);
  }

 private:
  struct Match {
    float xg = 0, gg = 0;
    uint16_t points[kVectors];
  };

  const float *weights_, *grid_;
  float magnitudes_[kPanelValues];  // negative where the stored sign is the wrong one

  float root_mean_square(const float* values, int group) const {
    double squares = 0, total = 0;
    for (int i = group * L.group; i < (group + 1) * L.group; ++i) {
      squares += double(weights_[i]) * values[i] * values[i];
      total += weights_[i];
    }
    const float size = float(__builtin_sqrt(squares / total));
    if (size > 1e12f) throw_scale_overflow();
    return size;
  }

  void take_signs(const float* values, int start, float size) {
    const auto flip_cost = [&](int i) { return weights_[i] * magnitudes_[i] * (magnitudes_[i] + size); };
    int bits = 0, cheapest = start;
    for (int i = start; i < start + 8; ++i) {
      magnitudes_[i] = abs(values[i]);
      bits |= (values[i] < 0) << (i - start);
      if (flip_cost(i) < flip_cost(cheapest)) cheapest = i;
    }
    if (L.even_signs && __builtin_parity(bits)) {
      bits ^= 1 << (cheapest - start);
      magnitudes_[cheapest] = -magnitudes_[cheapest];
    }
    signs[start / 8] = uint8_t(L.even_signs ? bits & 127 : bits);
  }

  template <int Count>
  void match(int group, const float (&candidates)[Count], Match (&matches)[Count]) const {
    for (int vector = 0; vector < kVectors; ++vector) {
      const int start = group * L.group + vector * L.dimensions;
      Floats xg[L.points / kLanes], gg[L.points / kLanes];
      for (int batch = 0; batch < L.points / kLanes; ++batch) {
        Floats products{}, squares{};
        for (int i = 0; i < L.dimensions; ++i) {
          const Floats g = load(grid_ + i * L.points + batch * kLanes), wg = g * weights_[start + i];
          products += wg * magnitudes_[start + i];
          squares += wg * g;
        }
        xg[batch] = products;
        gg[batch] = squares;
      }
      // Four scales at a time fit the registers, and hide the latency of each running minimum.
      static_assert(Count % 4 == 0);
      for (int first = 0; first < Count; first += 4) {
        Floats least[4];
        Ints where[4]{};
        for (Floats& cost : least) cost = splat(__builtin_inff());
        for (int batch = 0; batch < L.points / kLanes; ++batch) {
          for (int k = 0; k < 4; ++k) {
            const Floats cost = gg[batch] * (candidates[first + k] / 2) - xg[batch];
            where[k] = cost < least[k] ? Ints{} + batch : where[k];
            least[k] = min(cost, least[k]);
          }
        }
        for (int k = 0; k < 4; ++k) {
          int lane = 0;
          for (int other = 1; other < kLanes; ++other) lane = least[k][other] < least[k][lane] ? other : lane;
          const int batch = where[k][lane];
          matches[first + k].xg += xg[batch][lane];
          matches[first + k].gg += gg[batch][lane];
          matches[first + k].points[vector] = uint16_t(batch * kLanes + lane);
        }
      }
    }
  }

  float search_scale(int group, float guess) const {
    float candidates[] = {0.68f, 0.78f, 0.87f, 0.96f, 1.05f, 1.15f, 1.28f, 1.45f}, best = 0, best_gain = 0;
    for (float& candidate : candidates) candidate *= guess;
    Match matches[8];
    match(group, candidates, matches);
    for (const Match& found : matches) {
      const float fitted = found.xg / found.gg;
      if (fitted * found.xg > best_gain) best = fitted, best_gain = fitted * found.xg;
    }
    return best;
  }

  // Gives each group the best of the four odd multiples of `step` around its free scale, then refits the step.
  void nest_scales(const float (&free)[kGroups], float step) {
    float xg = 0, gg = 0;
    for (int group = 0; group < kGroups; ++group) {
      const int first = int(round_within(splat(free[group] / step / 2 - 2), 0, 12)[0]);
      float candidates[4];
      for (int k = 0; k < 4; ++k) candidates[k] = step * (2 * (first + k) + 1);
      Match matches[4];
      match(group, candidates, matches);
      const auto cost = [&](int k) { return candidates[k] * (candidates[k] * matches[k].gg - 2 * matches[k].xg); };
      int best = 0;
      for (int k = 1; k < 4; ++k) best = cost(k) < cost(best) ? k : best;
      scales[group] = uint8_t(first + best);
      for (int vector = 0; vector < kVectors; ++vector)
        points[group * kVectors + vector] = matches[best].points[vector];
      const float multiple = 2 * scales[group] + 1;
      xg += multiple * matches[best].xg;
      gg += multiple * multiple * matches[best].gg;
    }
    d = round_to_half(xg / gg / L.unit);
  }
};

}  // namespace packweight::ENCODER_ISA
