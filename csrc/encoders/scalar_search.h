// Scales for types that round each value alone: value = step * level + offset. One lane follows one group of values.
//
// The error is a jagged function of the scales, so a search tries several placements of a group's extremes among
// the levels. Each placement fixes the codes; least squares then gives the best scales for them, and their error.
#pragma once

#include "encoders/lanes.h"
#include "encoders/panel.h"

namespace packweight::ENCODER_ISA {

template <int Low, int High>
struct Integers {
  static constexpr float kLow = Low, kHigh = High;
  static Floats nearest(Floats x) { return round_within(x, Low, High); }
  static Ints code(Floats x) { return to_ints(nearest(x)) - Low; }
};

template <int... Ascending>
struct Table {
  static constexpr int kCount = sizeof...(Ascending);
  static constexpr float kLevels[kCount] = {Ascending...};
  static constexpr float kLow = kLevels[0], kHigh = kLevels[kCount - 1];

  static Ints reaches(Floats x, int level) { return x > (kLevels[level - 1] + kLevels[level]) / 2; }
  static Floats nearest(Floats x) {
    Ints level = Ints{} + int(kLow);
#pragma GCC unroll 16
    for (int i = 1; i < kCount; ++i) level += reaches(x, i) & int(kLevels[i] - kLevels[i - 1]);
    return __builtin_convertvector(level, Floats);
  }
  static Ints code(Floats x) {
    Ints code{};
    for (int i = 1; i < kCount; ++i) code -= reaches(x, i);
    return code;
  }
};

// Eight consecutive groups, transposed.
template <int Size>
struct Groups {
  Floats x[Size], w[Size];

  void read(const Panel& panel, int start = 0) {
    for (int i = 0; i < Size; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        x[i][lane] = panel.values[start + lane * Size + i];
        w[i][lane] = panel.weights[start + lane * Size + i];
      }
    }
  }

  Floats peaks() const {
    Floats best = x[0];
    for (int i = 1; i < Size; ++i) best = abs(x[i]) > abs(best) ? x[i] : best;
    return best;
  }
};

struct Scales {
  Floats step, offset{};
};

// Weighted sums over a group, where q is the level that each value rounds to.
struct Moments {
  Floats q{}, qq{}, xq{};
};

template <class Levels, int Size>
inline Moments moments(const Groups<Size>& groups, Scales scales) {
  const Floats inverse = reciprocal_or_zero(scales.step);
  Moments sums;
  for (int i = 0; i < Size; ++i) {
    const Floats q = Levels::nearest((groups.x[i] - scales.offset) * inverse), wq = groups.w[i] * q;
    sums.q += wq;
    sums.qq += wq * q;
    sums.xq += wq * groups.x[i];
  }
  return sums;
}

template <class Levels, int Size>
inline Floats squared_error(const Groups<Size>& groups, Scales scales) {
  const Floats inverse = reciprocal_or_zero(scales.step);
  Floats total{};
  for (int i = 0; i < Size; ++i) {
    const Floats x = groups.x[i] - scales.offset, error = x - scales.step * Levels::nearest(x * inverse);
    total += groups.w[i] * error * error;
  }
  return total;
}

// Evenly spaced candidates.
struct Sweep {
  float first = 0, spacing = 0;
  int count = 0;
  constexpr float operator[](int index) const { return first + spacing * index; }
};

// The value of the largest magnitude is placed on the lowest level, then at each point of the sweeps.
template <class Levels, int Size>
Floats search_symmetric(const Groups<Size>& groups, Sweep low, Sweep high = {}) {
  const Floats peaks = groups.peaks();
  Floats best = peaks / Levels::kLow, best_gain{};
  const auto consider = [&](Floats step) {
    const Moments sums = moments<Levels>(groups, {step});
    const Floats fitted = sums.xq / sums.qq, gain = fitted * sums.xq;
    best = gain > best_gain ? fitted : best;
    best_gain = max(gain, best_gain);
  };
  consider(best);
  for (int i = 0; i < low.count; ++i) consider(peaks / low[i]);
  for (int i = 0; i < high.count; ++i) consider(peaks / high[i]);
  consider(best);
  return best;
}

// Each end of a group overshoots its outermost level by each amount of the sweep, in steps.
template <class Levels, int Size>
Scales search_affine(const Groups<Size>& groups, Sweep overshoot, bool positive_offsets) {
  Floats low = positive_offsets ? groups.x[0] : Floats{}, high = groups.x[0], total{}, mean{};
  for (int i = 0; i < Size; ++i) {
    low = min(groups.x[i], low);
    high = max(groups.x[i], high);
    total += groups.w[i];
    mean += groups.w[i] * groups.x[i];
  }
  mean /= total;
  // About the mean, the step and the offset fit independently, and the sums lose no digits to a common offset.
  Groups<Size> centred = groups;
  for (Floats& x : centred.x) x -= mean;

  Scales best{(high - low) / Levels::kHigh, low};
  Floats best_gain{};
  const auto consider = [&](Scales scales) {
    const Moments sums = moments<Levels>(centred, {scales.step, scales.offset - mean});
    const Floats mean_level = sums.q / total, spread = sums.qq - sums.q * mean_level;
    const Floats step = sums.xq / spread, offset = mean - step * mean_level, gain = step * sums.xq;
    Ints better = (gain > best_gain) & (spread > 1e-3f * sums.qq);
    if (!positive_offsets) better &= offset <= 0;
    best = {better ? step : best.step, better ? offset : best.offset};
    best_gain = better ? gain : best_gain;
  };
  for (int below = 0; below < overshoot.count; ++below) {
    for (int above = 0; above < overshoot.count; ++above) {
      const Floats step = (high - low) / (Levels::kHigh + overshoot[below] + overshoot[above]);
      consider({step, low + step * overshoot[below]});
    }
  }
  consider(best);
  return best;
}

// A block whose groups have integer scales: step = d * steps[group] and offset = -dmin * offsets[group].
template <int Size>
struct NestedScales {
  static constexpr int kBatches = kPanelValues / Size / kLanes;
  float d = 0, dmin = 0;
  Floats steps[kBatches]{}, offsets[kBatches]{};

  Scales operator[](int batch) const { return {d * steps[batch], -dmin * offsets[batch]}; }
};

// Rounds the groups' free scales to multiples of two float16 units. Rounding moves the levels, so the neighbouring
// multiples are tried too. The units are then fitted to the codes that result.
template <class Levels, class Multiples, bool Affine, int Size, int Batches>
NestedScales<Size> nest_scales(const Groups<Size> (&groups)[Batches], const Scales (&free)[Batches]) {
  // Starting from zero, Clang 19 takes `abs(x) > 0 ? x : 0` to be positive and drops the next abs.
  Floats steps = free[0].step, offsets{};
  for (const Scales& scales : free) {
    steps = abs(scales.step) > abs(steps) ? scales.step : steps;
    offsets = min(scales.offset, offsets);
  }
  NestedScales<Size> block;
  block.d = round_to_half(peak(steps) / (Affine ? Multiples::kHigh : Multiples::kLow));
  block.dmin = round_to_half(-peak(offsets) / Multiples::kHigh);

  Floats total_error{}, ss{}, so{}, oo{}, xs{}, xo{};
  for (int batch = 0; batch < Batches; ++batch) {
    const Floats ideal = free[batch].step * reciprocal_or_zero(splat(block.d));
    Floats &best_step = block.steps[batch], &best_offset = block.offsets[batch], least = splat(__builtin_inff());
    constexpr float kNudges[] = {0, -1, 1};
    for (const float nudge : kNudges) {
      const Floats step = Multiples::nearest(ideal + nudge);
      // The offset makes up for the changed step at the middle level.
      const Floats wanted = free[batch].offset + (free[batch].step - block.d * step) * (Levels::kHigh / 2);
      for (int side = 0; side <= Affine; ++side) {
        const Floats offset =
            Affine ? Multiples::nearest(-wanted * reciprocal_or_zero(splat(block.dmin)) + (side - 0.5f)) : Floats{};
        const Floats error = squared_error<Levels>(groups[batch], {block.d * step, -block.dmin * offset});
        best_step = error < least ? step : best_step;
        best_offset = error < least ? offset : best_offset;
        least = min(error, least);
      }
    }
    total_error += least;
    const Moments sums = moments<Levels>(groups[batch], block[batch]);
    ss += best_step * best_step * sums.qq;
    xs += best_step * sums.xq;
    so += best_step * best_offset * sums.q;
    for (int i = 0; Affine && i < Size; ++i) {
      oo += best_offset * best_offset * groups[batch].w[i];
      xo += best_offset * groups[batch].w[i] * groups[batch].x[i];
    }
  }

  NestedScales<Size> refitted = block;
  if constexpr (Affine) {
    const double a = sum(ss), b = sum(so), c = sum(oo), determinant = a * c - b * b;
    refitted.d = round_to_half(float((c * sum(xs) - b * sum(xo)) / determinant));
    refitted.dmin = round_to_half(float((b * sum(xs) - a * sum(xo)) / determinant));
  } else {
    refitted.d = round_to_half(sum(xs) / sum(ss));
  }
  Floats refitted_error{};
  for (int batch = 0; batch < Batches; ++batch) refitted_error += squared_error<Levels>(groups[batch], refitted[batch]);
  return sum(refitted_error) < sum(total_error) ? refitted : block;
}

// The second half of every encoder: with the scales settled, each value takes its nearest level.
template <class Levels, int Size>
void choose_codes(const Panel& panel, int start, Scales scales, uint8_t* codes) {
  const Floats inverse = reciprocal_or_zero(scales.step);
  for (int group = 0; group < kLanes; ++group) {
    for (int at = start + group * Size; at < start + (group + 1) * Size; at += kLanes) {
      const Ints code = Levels::code((load(panel.values + at) - scales.offset[group]) * inverse[group]);
      for (int lane = 0; lane < kLanes; ++lane) codes[at + lane] = uint8_t(code[lane]);
    }
  }
}

}  // namespace packweight::ENCODER_ISA
