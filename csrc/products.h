// The operations on packed matrices. Each shares its work among torch's threads.
#pragma once

#include <span>

#include "matrix.h"

namespace packweight {

struct Product {
  Matrix matrix;
  Rows x, y;
  int64_t tokens;
  Rows bias = {};  // one row, or none
};

// y = x W^T + bias for each product. Many at once, such as experts or q, k and v, cost one fork and join.
void multiply(std::span<const Product> products, bool exact);

// The same with a dense weight, in float32: y = scale * x W^T + bias, or with `adds`, y += scale * x W^T.
struct DenseProduct {
  Dense matrix;
  Rows x, y;
  int64_t tokens;
  Rows bias = {};
  float scale = 1;
  bool adds = false;
};

void multiply_dense(std::span<const DenseProduct> products);

// y = x W. Unless `exact`, both may be rounded to 16-bit integers where y is of 16 bits, whose own rounding is coarser.
void multiply_transposed(std::span<const Product> products, bool exact);

void dequantize(const Matrix& stack, int64_t experts, const Rows& result);
void gather_rows(const Matrix& matrix, std::span<const int64_t> rows, const Rows& result);

}  // namespace packweight
