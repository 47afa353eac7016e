// Cuts a matrix into panels and shares them among the threads.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <cstring>
#include <stdexcept>

#include "encoders/panel.h"
#include "threads.h"

#ifdef PACKWEIGHT_ENCODERS_AVX2
#include "x86_features.h"
#endif

namespace nb = nanobind;

namespace packweight {

void throw_scale_overflow() { throw std::overflow_error("a block's scale does not fit float16"); }

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

constexpr int64_t kPanelsPerTask = 8;

const BlockEncoder& find_encoder(const char* name, [[maybe_unused]] bool portable) {
  const BlockEncoder* encoder = baseline::kEncoders;
#ifdef PACKWEIGHT_ENCODERS_AVX2
  static const bool has_avx2 = x86_features().avx2;
  if (!portable && has_avx2) encoder = avx2::kEncoders;
#endif
  for (; encoder->name; ++encoder) {
    if (std::strcmp(encoder->name, name) == 0) return *encoder;
  }
  throw std::invalid_argument("no encoder has this name");
}

void encode_blocks(const char* name, Array<const float, 2> values, Array<const float, 1> weights,
                   Array<const float, 2> grid, Array<uint8_t, 2> out, std::optional<Array<const float, 2>> spread,
                   std::optional<Array<float, 2>> rounded, bool portable) {
  const BlockEncoder& encoder = find_encoder(name, portable);
  const int64_t columns = values.shape(1), count = values.size(), block = encoder.block_values;
  if (columns % block || int64_t(weights.size()) != columns || out.shape(0) != values.shape(0) ||
      int64_t(out.shape(1)) != columns / block * encoder.block_bytes ||
      int64_t(grid.shape(0)) != encoder.grid_dimensions || int64_t(grid.shape(1)) != encoder.grid_points ||
      (spread && (columns != kPanelValues || spread->size() != kPanelValues * kPanelValues || !rounded ||
                  int64_t(rounded->size()) != count))) {
    throw std::invalid_argument("the sizes of the arrays do not suit this type");
  }

  // Blocks follow one another across rows, so a panel may hold the end of one row and the start of the next.
  const auto encode_panel = [&](int64_t start) {
    const int64_t filled = std::min<int64_t>(kPanelValues, count - start);
    alignas(32) float x[kPanelValues]{}, w[kPanelValues];
    uint8_t bytes[2 * kPanelValues]{};
    std::copy_n(values.data() + start, filled, x);
    for (int64_t at = 0; at < kPanelValues; at += block) {
      std::copy_n(weights.data() + (start + at) % columns, block, w + at);
    }
    encoder.encode(
        {x, w, grid.data(), bytes, spread ? spread->data() : nullptr, spread ? rounded->data() + start : nullptr});
    std::copy_n(bytes, filled / block * encoder.block_bytes, out.data() + start / block * encoder.block_bytes);
  };
  constexpr int64_t kTaskValues = kPanelsPerTask * kPanelValues;
  parallel_for((count + kTaskValues - 1) / kTaskValues, [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kTaskValues);
    for (int64_t start = task * kTaskValues; start < end; start += kPanelValues) encode_panel(start);
  });
}

}  // namespace

void bind_blocks(nb::module_& module) {
  module.def("encode_blocks", &encode_blocks, nb::arg("name"), nb::arg("values"), nb::arg("weights"), nb::arg("grid"),
             nb::arg("out").noconvert(), nb::arg("spread") = nb::none(), nb::arg("rounded").noconvert() = nb::none(),
             nb::arg("portable") = false, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace packweight
