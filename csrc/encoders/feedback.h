// Error feedback within a panel. A group is rounded once for each of several scales, with feedback, and the scale whose
// rounding changes the layer's output least is kept. A scale that is fitted beforehand loses its luck to the feedback.
#pragma once

#include "encoders/lanes.h"
#include "encoders/panel.h"

namespace packweight::ENCODER_ISA {

// A panel's values, as corrected for the errors of the groups that are done.
class Corrected {
 public:
  explicit Corrected(const Panel& panel) : panel_(panel) { __builtin_memcpy(values_, panel.values, sizeof values_); }

  const float* at(int column) const { return values_ + column; }
  const float* spread(int from, int to) const { return panel_.spread + from * kPanelValues + to; }

  // Whether one column of a group counts as much as many others. Only the scale can bring a level close to its value,
  // which may take a scale that suits the others badly.
  bool has_heavy_column(int start, int size) const {
    Floats total{}, heaviest{};
    for (int at = start; at < start + size; at += kLanes)
      total += load(panel_.weights + at), heaviest = max(load(panel_.weights + at), heaviest);
    return peak(heaviest) * (size - 1) > kHeavy * (sum(total) - peak(heaviest));
  }

  // `misses` are what each value was when its turn came, less what it was rounded to.
  template <int Size>
  void finish_group(int start, const float (&misses)[Size], const float (&rounded)[Size]) {
    __builtin_memcpy(panel_.rounded + start, rounded, sizeof rounded);
    for (int to = start + Size; to < kPanelValues; to += 2 * kLanes) {
      Floats sums[2][2] = {};
      for (int i = 0; i < Size; i += 2) {
        for (int k = 0; k < 4; ++k)
          sums[k / 2][k % 2] += misses[i + k % 2] * load(spread(start + i + k % 2, to + k / 2 * kLanes));
      }
      for (int k = 0; k < 2; ++k)
        store(values_ + to + k * kLanes, load(at(to + k * kLanes)) - (sums[k][0] + sums[k][1]));
    }
  }

 private:
  static constexpr float kHeavy = 12;

  const Panel& panel_;
  float values_[kPanelValues];
};

}  // namespace packweight::ENCODER_ISA
