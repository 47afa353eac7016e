// Runs the kernels of one instruction set where Python cannot: reads commands from stdin and writes floats to stdout.
#include <cmath>
#include <iostream>

#include "products.h"
#include "tables.h"
#include "tiling.h"

namespace packweight {
namespace isa {
extern const Kernels PW_ISA;
}
const Kernels& kernels() { return isa::PW_ISA; }
}  // namespace packweight

using namespace packweight;

template <class T = int64_t>
T word() {
  T value;
  std::cin >> value;
  return value;
}

// A count on a line of its own, then that many values.
template <class T = float>
std::vector<T> array() {
  std::vector<T> values(word());
  std::cin.get();
  std::cin.read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

void print(const std::vector<float>& values) {
  std::cout.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

void run_matrix() {
  Layout layout{word<std::string>(),
                word(),
                word(),
                word(),
                word(),
                word<int>(),
                word<int>(),
                Scales(word()),
                word<int>(),
                word<int>(),
                word(),
                word(),
                Float(word()),
                word<int>(),
                false,
                word(),
                word(),
                word(),
                word(),
                word(),
                word()};
  const auto plain = array<uint8_t>();
  const auto shared = array<int32_t>();
  const int64_t rows = plain.size() / layout.row_bytes, columns = layout.columns;
  std::vector<uint8_t> tiled(plain.size());
  rearrange({&layout, plain.data(), shared.data(), rows}, 1, tiled.data());
  layout.tiled = true;
  const Matrix matrix{&layout, tiled.data(), shared.data(), rows};

  std::vector<float> weight(rows * columns);
  dequantize(matrix, 1, {weight.data(), Float::f32, columns});
  print(weight);
  for (int64_t products = word(); products--;) {
    const std::string mode = word<std::string>();
    const int64_t inputs = mode == "transposed" ? rows : columns, outputs = rows + columns - inputs;
    auto x = array();
    const int64_t tokens = x.size() / inputs;
    std::vector<float> y(tokens * outputs);
    const Product product{matrix, {x.data(), Float::f32, inputs}, {y.data(), Float::f32, outputs}, tokens};
    mode == "transposed" ? multiply_transposed({&product, 1}, true) : multiply({&product, 1}, mode == "exact");
    print(y);
  }
}

const LayerKernels& layers() { return kernels().layers; }

// Causal, with the queries at the last positions.
void run_attention() {
  const int size = word<int>();
  const auto q = array(), keys = array(), values = array();
  const int length = keys.size() / size;
  std::vector<uint16_t> halves(2 * keys.size());
  std::vector<float> scales(2 * length), out(q.size()), scratch(attention_scratch(size, size) + 16);
  for (int row = 0; row < 2 * length; ++row) {
    scales[row] = layers().to_cache(&(row < length ? keys : values)[row % length * size], size, &halves[row * size]);
  }
  Queries queries{};
  queries.count = q.size() / size, queries.scale = 1 / std::sqrt(float(size));
  queries.keys = {&halves[0], &scales[0], size, size};
  queries.values = {&halves[keys.size()], &scales[length], size, size};
  for (int i = 0; i < queries.count; ++i) {
    queries.q[i] = &q[i * size], queries.out[i] = &out[i * size], queries.sink[i] = -INFINITY;
    queries.last[i] = length - queries.count + i + 1;
  }
  layers().attend(queries, reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(scratch.data()), 64)));
  print(out);
}

// Each row is | query | key | values | decay | rate |.
void run_recurrence() {
  const int size = word<int>(), columns = word<int>(), stride = 2 * size + columns + 2;
  const bool delta_rule = word();
  const auto rows = array();
  const int64_t tokens = rows.size() / stride;
  std::vector<float> state(size * kStateColumns), out(tokens * columns);
  layers().recur({state.data(), size, columns, tokens, &rows[0], &rows[size], &rows[2 * size], &rows[stride - 2],
                  &rows[stride - 1], stride, out.data(), columns, delta_rule});
  print(out);
}

void run_convolution() {
  const auto weights = array(), bias = array();
  auto x = array();
  const int64_t channels = bias.size(), taps = weights.size() / channels;
  std::vector<float> history((taps - 1) * channels);
  layers().convolve(weights.data(), bias.data(), taps, channels, history.data(), channels, x.data(), channels,
                    x.size() / channels);
  print(x);
}

void run_dense() {
  const int64_t columns = word();
  auto weight = array(), x = array();
  const int64_t rows = weight.size() / columns, tokens = x.size() / columns;
  std::vector<float> y(tokens * rows);
  const DenseProduct product{{weight.data(), Float::f32, rows, columns, columns, 1, 0},
                             {x.data(), Float::f32, columns},
                             {y.data(), Float::f32, rows},
                             tokens};
  multiply_dense({&product, 1});
  print(y);
}

int main() {
  for (std::string command; std::cin >> command;) {
    if (command == "matrix") run_matrix();
    if (command == "attention") run_attention();
    if (command == "recurrence") run_recurrence();
    if (command == "convolution") run_convolution();
    if (command == "dense") run_dense();
    if (command == "grid") {
      const std::string type = word<std::string>();
      set_grid(type, array<int8_t>());
    }
    if (command == "norm" || command == "silu" || command == "softmax") {
      auto a = array();
      const auto b = array();
      float* x = a.data();
      const int64_t count = a.size();
      if (command == "norm")
        layers().weigh(x, 1 / std::sqrt(layers().sum_squares(x, count) / count), b.data(), 0, count, x);
      if (command == "silu") layers().gate({Activation::silu}, x, b.data(), count, x);
      if (command == "softmax") {
        layers().weigh(x, 1 / layers().exponentials(x, layers().peak(x, count), b[0], count, x), nullptr, 0, count, x);
      }
      print(a);
    }
  }
}
