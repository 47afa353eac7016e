// Rounds pairs of values to the nearest point of a grid in the plane, for HIGGS.
//
// A square around the origin is cut into cells much smaller than the gaps between points. Each cell lists the points
// that can be nearest to anything inside it, which is usually just one, so a search costs the same for any grid.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "threads.h"

namespace nb = nanobind;

namespace packweight {
namespace {

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;

struct Point {
  float x, y;
};

float squared_distance(Point a, Point b) { return (a.x - b.x) * (a.x - b.x) + (a.y - b.y) * (a.y - b.y); }

class Grid {
 public:
  explicit Grid(Array<const float, 2> points) {
    if (points.shape(0) < 1 || points.shape(0) > 256 || points.shape(1) != 2) {
      throw nb::value_error("a grid is 1 to 256 points of two coordinates");
    }
    for (size_t i = 0; i < points.shape(0); ++i) points_.push_back({points(i, 0), points(i, 1)});
    for (int cell = 0; cell < kSide * kSide; ++cell) add_cell({centre(cell / kSide), centre(cell % kSide)});
    // Values outside the square get one more cell, which lists every point.
    starts_.push_back(candidates_.size());
    for (size_t i = 0; i < points_.size(); ++i) candidates_.push_back(i);
    starts_.push_back(candidates_.size());
  }

  // For each group (a row of `values`), takes the best of its row of `choices` as the scale, and rounds with that.
  void round(Array<const float, 2> values, Array<const float, 2> choices, Array<float, 1> scales,
             Array<uint8_t, 2> codes) const {
    const int64_t groups = values.shape(0), pairs = codes.shape(1), tries = choices.shape(1);
    if (values.shape(1) != 2 * codes.shape(1) || tries < 1 || choices.shape(0) != values.shape(0) ||
        scales.shape(0) != values.shape(0) || codes.shape(0) != values.shape(0)) {
      throw nb::value_error("expected values [n, 2m], choices [n, k], scales [n] and codes [n, m]");
    }
    const int64_t batch = std::max<int64_t>(1, kTaskPairs / std::max<int64_t>(pairs, 1));
    nb::gil_scoped_release unlocked;
    parallel_for((groups + batch - 1) / batch, [&](int64_t task) {
      for (int64_t group = task * batch; group < std::min(groups, (task + 1) * batch); ++group) {
        const float* source = values.data() + 2 * pairs * group;
        const float scale = scales(group) = best_scale(source, pairs, &choices(group, 0), tries);
        for (int64_t pair = 0; pair < pairs; ++pair) {
          codes(group, pair) = scale > 0 ? nearest({source[2 * pair] / scale, source[2 * pair + 1] / scale}) : 0;
        }
      }
    });
  }

 private:
  static constexpr int kSide = 256;
  static constexpr float kReach = 5.0f, kCellWidth = 2 * kReach / kSide;
  static constexpr int64_t kTaskPairs = 8192, kRunPairs = 16;

  static float centre(int index) { return (index + 0.5f) * kCellWidth - kReach; }

  // The row or column of cells nearest to a coordinate. NaN goes to the first.
  static int index_of(float value) {
    return static_cast<int>(std::min(kSide - 1.0f, std::max(0.0f, (value + kReach) * (1 / kCellWidth))));
  }

  void add_cell(Point middle) {
    const auto closer = [&](Point a, Point b) { return squared_distance(a, middle) < squared_distance(b, middle); };
    const auto winner = std::min_element(points_.begin(), points_.end(), closer);
    central_.push_back(winner - points_.begin());
    starts_.push_back(candidates_.size());
    for (size_t i = 0; i < points_.size(); ++i) {
      // The gap between two squared distances is linear, so a corner bounds it. The 1% is for rounding.
      const float gap = squared_distance(points_[i], middle) - squared_distance(*winner, middle);
      const float slope = std::abs(points_[i].x - winner->x) + std::abs(points_[i].y - winner->y);
      if (!(gap > 1.01f * kCellWidth * slope)) candidates_.push_back(i);
    }
  }

  // The lowest code wins a tie.
  uint8_t nearest(Point value) const {
    const bool inside = std::abs(value.x) < kReach && std::abs(value.y) < kReach;
    const int cell = inside ? index_of(value.x) * kSide + index_of(value.y) : kSide * kSide;
    uint8_t best = candidates_[starts_[cell]];
    float least = squared_distance(points_[best], value);
    for (uint32_t i = starts_[cell] + 1; i < starts_[cell + 1]; ++i) {
      const float distance = squared_distance(points_[candidates_[i]], value);
      best = distance < least ? candidates_[i] : best;
      least = std::min(least, distance);
    }
    return best;
  }

  float best_scale(const float* values, int64_t pairs, const float* choices, int64_t tries) const {
    float best = choices[0];
    double least = std::numeric_limits<double>::infinity();
    for (int64_t i = 0; tries > 1 && i < tries; ++i) {
      if (!(choices[i] > 0)) continue;
      const double error = double{estimate_error(values, pairs, 1 / choices[i])} * choices[i] * choices[i];
      if (error < least) least = error, best = choices[i];
    }
    return best;
  }

  // Comparing scales needs no exact search: a cell's central point is as good as the nearest, and takes no branch.
  // The loops are separate so that compilers vectorize all but the lookup.
  float estimate_error(const float* values, int64_t pairs, float factor) const {
    float scaled[2 * kRunPairs], errors[2 * kRunPairs] = {}, rounded[2 * kRunPairs], total = 0;
    int indices[2 * kRunPairs];
    for (int64_t start = 0; start < pairs; start += kRunPairs) {
      const int64_t count = 2 * std::min(kRunPairs, pairs - start);
      for (int64_t i = 0; i < count; ++i) indices[i] = index_of(scaled[i] = values[2 * start + i] * factor);
      for (int64_t i = 0; i < count; i += 2) {
        const Point point = points_[central_[indices[i] * kSide + indices[i + 1]]];
        rounded[i] = point.x, rounded[i + 1] = point.y;
      }
      for (int64_t i = 0; i < count; ++i) errors[i] += (scaled[i] - rounded[i]) * (scaled[i] - rounded[i]);
    }
    for (const float error : errors) total += error;
    return total;
  }

  std::vector<Point> points_;
  std::vector<uint8_t> central_;     // for each cell, the point nearest to its middle
  std::vector<uint32_t> starts_;     // for each cell, where its candidates begin
  std::vector<uint8_t> candidates_;  // codes, in rising order within a cell
};

}  // namespace

void bind_nearest(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Grid>(module, "Grid")
      .def(nb::init<Array<const float, 2>>())
      .def("round", &Grid::round, "values"_a, "choices"_a, "scales"_a.noconvert(), "codes"_a.noconvert());
}

}  // namespace packweight
