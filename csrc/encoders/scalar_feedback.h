// Rounding with feedback, for types that round each value alone. One lane follows one candidate for a group's scales.
#pragma once

#include "encoders/feedback.h"
#include "encoders/scalar_search.h"

namespace packweight::ENCODER_ISA {

inline constexpr int kCandidateBatches = 4, kCandidates = kCandidateBatches * kLanes;

// The extremes of a group. `low` is at most zero.
struct Range {
  float low = 0, high = 0;

  float peak() const { return high > -low ? high : low; }
};

// Candidates first to first + 7 of kCandidates, from one end of the sweeps to the other.
inline Floats placements(Sweep low, Sweep high, int first) {
  const int lows = high.count ? kCandidates * low.count / (low.count + high.count) : kCandidates;
  Floats result;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int i = first + lane;
    const Sweep& sweep = i < lows ? low : high;
    const float share = i < lows ? (i + 0.5f) / lows : (i - lows + 0.5f) / (kCandidates - lows);
    result[lane] = sweep.first + sweep.spacing * (share * sweep.count - 0.5f);
  }
  return result;
}

inline Scales symmetric_candidates(Range range, Sweep low, Sweep high, int first) {
  return {range.peak() / placements(low, high, first)};
}

// Each end overshoots its outermost level by about the amounts of the sweep, in a lattice that covers their square.
template <class Levels>
Scales affine_candidates(Range range, Sweep overshoot, int first) {
  Floats below, above;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto amount = [&](int i) {
      return overshoot.first + overshoot.spacing * ((i % kCandidates + 0.5f) / kCandidates * overshoot.count - 0.5f);
    };
    below[lane] = amount(first + lane), above[lane] = amount(7 * (first + lane));
  }
  const Floats step = (range.high - range.low) / (Levels::kHigh + below + above);
  return {step, range.low + step * below};
}

// Gives each of eight groups its codes. `scales` comes with those that suit rounding without feedback, which are a
// candidate too, and leaves with the chosen ones. propose(range, first) gives eight others that the type can store.
template <class Levels, int Size>
void round_with_feedback(Corrected& values, int first_column, Scales& scales, uint8_t* codes, auto propose) {
  for (int group = 0, start = first_column; group < kLanes; ++group, start += Size) {
    const float* x = values.at(start);
    Range range{0, x[0]};
    for (int i = 0; i < Size; ++i) range = {x[i] < range.low ? x[i] : range.low, x[i] > range.high ? x[i] : range.high};
    Scales tried[kCandidateBatches];
    Floats inverses[kCandidateBatches], costs[kCandidateBatches] = {};
    for (int batch = 0; batch < kCandidateBatches; ++batch) tried[batch] = propose(range, batch * kLanes);
    tried[0].step[0] = scales.step[group], tried[0].offset[0] = scales.offset[group];
    for (int batch = 0; batch < kCandidateBatches; ++batch) inverses[batch] = reciprocal_or_zero(tried[batch].step);

    Floats misses[Size][kCandidateBatches], levels[Size][kCandidateBatches];
    for (int i = 0; i < Size; ++i) {
      Floats wanted[kCandidateBatches];
      for (int batch = 0; batch < kCandidateBatches; ++batch) wanted[batch] = x[i] - tried[batch].offset;
      for (int done = 0; done < i; ++done) {
        const float share = *values.spread(start + done, start + i);
        for (int batch = 0; batch < kCandidateBatches; ++batch) wanted[batch] -= share * misses[done][batch];
      }
      for (int batch = 0; batch < kCandidateBatches; ++batch) {
        levels[i][batch] = Levels::nearest(wanted[batch] * inverses[batch]);
        misses[i][batch] = wanted[batch] - tried[batch].step * levels[i][batch];
        const Floats error = misses[i][batch] * *values.spread(start + i, start + i);
        costs[batch] += error * error;
      }
    }

    int batch = 0, lane = 0;
    for (int i = 1; i < kCandidates; ++i) {
      if (costs[i / kLanes][i % kLanes] < costs[batch][lane]) batch = i / kLanes, lane = i % kLanes;
    }
    scales.step[group] = tried[batch].step[lane], scales.offset[group] = tried[batch].offset[lane];
    float missed[Size], rounded[Size];
    for (int i = 0; i < Size; ++i) missed[i] = misses[i][batch][lane], rounded[i] = levels[i][batch][lane];
    for (int at = 0; at < Size; at += kLanes) {
      const Ints code = Levels::code(load(rounded + at));
      for (int i = 0; i < kLanes; ++i) codes[start + at + i] = uint8_t(code[i]);
      store(rounded + at, load(rounded + at) * scales.step[group] + scales.offset[group]);
    }
    values.finish_group(start, missed, rounded);
  }
}

}  // namespace packweight::ENCODER_ISA
