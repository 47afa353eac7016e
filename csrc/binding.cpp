// The module packweight._kernels. Tensors arrive as addresses, after packweight.kernels has checked their sizes.
#include "binding.h"

#include <bit>

#include "kernels.h"
#include "products.h"
#include "tables.h"
#include "threads.h"
#include "tiling.h"

using namespace packweight;

namespace {

Layout read_layout(nb::handle layout) {
  const auto number = [&](const char* name) { return nb::cast<int64_t>(layout.attr(name)); };
  const auto shift = [&](const char* step) { return number(step) ? std::countr_zero(uint64_t(number(step))) : 30; };
  const nb::dict sections = nb::cast<nb::dict>(layout.attr("sections"));
  const auto start = [&](const char* name) {
    return sections.contains(name) ? nb::cast<int64_t>(sections[name].attr("start")) : -1;
  };
  return {
      .codes = nb::cast<std::string>(layout.attr("codes")),
      .columns = number("columns"),
      .stored_columns = number("stored_columns"),
      .header_bytes = number("header_bytes"),
      .row_bytes = number("row_bytes"),
      .block_bytes = nb::cast<int>(layout.attr("block").attr("size")),
      .odd_offset = nb::cast<int>(layout.attr("block").attr("odd_offset")),
      .scales = named<Scales>(layout.attr("scales"), {"none", "f32", "f16", "bf16", "nested", "squared", "divisor"}),
      .scale_shift = shift("scale_step"),
      .nested_shift = shift("nested_step"),
      .factor_count = number("factor_count"),
      .zero_points = nb::cast<bool>(layout.attr("zero_points")) ? number("scale_bytes") / 4 : -1,
      .rounding = named<Float>(layout.attr("rounding"), {"f32", "f16", "bf16"}),
      .rotation = int(number("rotation")),
      .tiled = nb::cast<bool>(layout.attr("tiled")),
      .table = start("table"),
      .nested_map = start("nested_map"),
      .step_units = start("step_units"),
      .runs = start("runs"),
      .order = start("order"),
      .shared_words = number("shared_words"),
  };
}

Product product_of(const Matrix& matrix, Address x, Address y, int type, int64_t tokens, bool transposed) {
  const int64_t columns = matrix.layout->columns, rows = matrix.row_count;
  return {matrix,
          {at(x), Float(type), transposed ? rows : columns},
          {at(y), Float(type), transposed ? columns : rows},
          tokens};
}

void linear(const Matrix& matrix, Address x, Address y, Address bias, int type, int64_t tokens, bool transposed,
            bool exact) {
  Product product = product_of(matrix, x, y, type, tokens, transposed);
  product.bias = {at(bias), Float(type), 0};
  transposed ? multiply_transposed({&product, 1}, exact) : multiply({&product, 1}, exact);
}

void grouped_linear(const Matrix& stack, Address x, Address y, int type, int64_t tokens, Address counts,
                    int64_t experts, bool transposed, bool exact) {
  const Product whole = product_of(stack, x, y, type, tokens, transposed);
  std::vector<Product> products;
  int64_t first = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t count = at<int64_t>(counts)[expert];
    if (count < 0 || count > tokens - first) throw Refusal("m_sizes does not fit the input");
    if (count) products.push_back({stack.expert(expert), whole.x.from(first), whole.y.from(first), count});
    first += count;
  }
  transposed ? multiply_transposed(products, exact) : multiply(products, exact);
}

void bind_operations(nb::module_& module) {
  nb::class_<Layout>(module, "Layout").def("__init__", [](Layout* self, nb::handle layout) {
    new (self) Layout(read_layout(layout));
  });
  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Layout& layout, Address rows, Address shared, int64_t row_count) {
            new (self) Matrix{&layout, at<uint8_t>(rows), at<int32_t>(shared), row_count};
          },
          nb::keep_alive<1, 2>());

  module.def("linear", linear, WithoutGil());
  module.def("grouped_linear", grouped_linear, WithoutGil());
  module.def(
      "dequantize",
      [](const Matrix& stack, int64_t experts, Address result, int type) {
        dequantize(stack, experts, {at(result), Float(type), stack.layout->columns});
      },
      WithoutGil());
  module.def(
      "gather",
      [](const Matrix& matrix, Address rows, size_t count, Address result, int type) {
        gather_rows(matrix, {at<int64_t>(rows), count}, {at(result), Float(type), matrix.layout->columns});
      },
      WithoutGil());
  module.def(
      "rearrange",
      [](const Matrix& stack, int64_t experts, Address result) { rearrange(stack, experts, at<uint8_t>(result)); },
      WithoutGil());
}

void bind_probes(nb::module_& module) {
  module.def(
      "read_memory",
      [](Address bytes, int64_t count) {
        constexpr int64_t kPiece = (4 << 20) - 5376;  // keeps its streams out of each other's cache sets
        parallel_for(count / kPiece,
                     [&](int64_t piece) { kernels().read_memory(at<uint8_t>(bytes) + piece * kPiece, kPiece); });
        return count / kPiece * kPiece;
      },
      WithoutGil());
  module.def(
      "run_dots",
      [](int64_t rounds) {
        std::atomic<int64_t> operations = 0;
        parallel_for(thread_count(), [&](int64_t) { operations += kernels().run_dots(rounds); });
        return operations.load();
      },
      WithoutGil());
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a model that lives until exit is no leak
  // What the kernels refuse is the user's to mend.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Refusal& error) {
      PyErr_SetString(nb::module_::import_("packweight.errors").attr("PackweightError").ptr(), error.what());
    }
  });
  module.def("share_threads", share_threads);
  module.def("paths", [] {
    std::vector<std::string> names;
    for (const Kernels* each : available_kernels()) names.push_back(each->name);
    return names;
  });
  module.def("path", [] { return kernels().name; });
  module.def("use_path", use_kernels);
  module.def("set_grid",
             [](std::string_view type, Address points, size_t count) { set_grid(type, {at<int8_t>(points), count}); });
  bind_operations(module);
  bind_engine(module);
  bind_probes(module);
}
