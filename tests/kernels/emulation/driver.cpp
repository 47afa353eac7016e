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
    mode == "transposed" ? multiply_transposed({&product, 1}) : multiply({&product, 1}, mode == "exact");
    print(y);
  }
}

// Causal, with the queries at the last positions.
void run_attention() {
  Attention attention{};
  const int size = attention.head_size = word<int>();
  const auto q = array();
  const auto keys = array<uint16_t>(), values = array<uint16_t>();
  std::vector<float> out(q.size()), scratch(attention_scratch(keys.size() / size, size) + 16);
  attention.queries = q.size() / size, attention.keys = keys.data(), attention.values = values.data();
  attention.scale = 1 / std::sqrt(float(size));
  for (int i = 0; i < attention.queries; ++i) {
    attention.q[i] = &q[i * size], attention.out[i] = &out[i * size], attention.sink[i] = -INFINITY;
    attention.last[i] = keys.size() / size - attention.queries + i + 1;
  }
  kernels().attend(attention, reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(scratch.data()), 64)));
  print(out);
}

int main() {
  for (std::string command; std::cin >> command;) {
    if (command == "matrix") run_matrix();
    if (command == "attention") run_attention();
    if (command == "grid") {
      const std::string type = word<std::string>();
      set_grid(type, array<int8_t>());
    }
    if (command == "norm" || command == "silu") {
      auto a = array();
      const auto b = array();
      if (command == "norm") kernels().rms_norm(a.data(), b.data(), 0, 1e-6f, a.size(), a.data());
      if (command == "silu") kernels().gate(Activation::silu, 0, 0, a.data(), b.data(), a.size());
      print(a);
    }
  }
}
