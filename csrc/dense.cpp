// Products with dense weights: routers, adapters and layers that were not packed.
#include <algorithm>

#include "plan.h"
#include "products.h"
#include "threads.h"
#include "tiling.h"

namespace packweight {
namespace {

constexpr int64_t kTaskValues = 8 << 10, kTaskTokens = 96, kFewTokens = 3;

// Up to 16 rows of some columns as floats, with zeros after them.
void read_rows(const Dense& matrix, int64_t first, int64_t column, int64_t columns, int64_t stride, float* result) {
  const int64_t count = std::min<int64_t>(kTileRows, matrix.rows - first), size = size_of(matrix.type);
  if (count < kTileRows || columns < stride) std::fill_n(result, kTileRows * stride, 0.0f);
  for (int64_t row = 0; row < count; ++row) {
    const char* values = static_cast<const char*>(matrix.at(first + row, column));
    if (matrix.column_stride != 1) {
      char* together = Workspace::mine().other_row.get<char>(columns * size);
      const int64_t step = matrix.column_stride * size;
      for (int64_t i = 0; i < columns; ++i) {
        size == 4 ? std::memcpy(together + 4 * i, values + i * step, 4)
                  : std::memcpy(together + 2 * i, values + i * step, 2);
      }
      values = together;
    }
    kernels().to_floats(values, matrix.type, columns, result + row * stride);
  }
}

// sums[token][16] for the 16 rows from `first` on.
void multiply_tile(const Dense& matrix, int64_t first, const Rows& x, int64_t tokens, float* sums) {
  Workspace& workspace = Workspace::mine();
  const int64_t columns = matrix.columns, padded = round_up(columns, 16);
  const bool in_place =
      matrix.type == Float::f32 && matrix.column_stride == 1 && columns == padded && first + kTileRows <= matrix.rows;
  const int64_t stride = in_place ? matrix.row_stride : padded;
  float* copy = in_place ? nullptr : workspace.panels.get<float>(kTileRows * padded);
  if (copy) read_rows(matrix, first, 0, columns, padded, copy);
  const float* rows = copy ? copy : static_cast<const float*>(matrix.at(first));

  if (tokens <= kFewTokens || x.picks) {
    for (int64_t token = 0; token < tokens; ++token) {
      float* input = columns == padded ? x.floats(token) : workspace.row.get<float>(padded);
      if (columns != padded) std::fill(std::copy_n(x.floats(token), columns, input), input + padded, 0.0f);
      kernels().layers.dots(rows, stride, padded, input, sums + token * kTileRows);
    }
    return;
  }
  std::fill_n(sums, tokens * kTileRows, 0.0f);
  for (int64_t column = 0; column < columns; column += kFloatPanelColumns) {
    const int64_t depth = std::min(kFloatPanelColumns, columns - column);
    transpose_words(rows + column, 4 * stride, workspace.floats, 4 * kTileRows, kTileRows, round_up(depth, 16));
    kernels().float_gemm(workspace.floats, depth, x.floats(0, column), x.stride, tokens, sums);
  }
}

int64_t task_rows(const DenseProduct& product) {
  return round_up(ceil_div(kTaskValues, product.matrix.columns), kTileRows);
}

void run_task(const DenseProduct& product, int64_t task) {
  const int64_t shares = ceil_div(product.tokens, kTaskTokens), first_token = task % shares * kTaskTokens;
  const int64_t tokens = std::min(kTaskTokens, product.tokens - first_token);
  const int64_t begin = task / shares * task_rows(product),
                end = std::min(begin + task_rows(product), product.matrix.rows);
  alignas(64) float sums[kTaskTokens * kTileRows];
  for (int64_t first = begin; first < end; first += kTileRows) {
    const int64_t count = std::min<int64_t>(kTileRows, end - first);
    float bias[kTileRows] = {};
    if (product.bias.data) kernels().to_floats(product.bias.at(0, first), product.bias.type, count, bias);
    multiply_tile(product.matrix, first, product.x.from(first_token), tokens, sums);
    for (int64_t token = 0; token < tokens; ++token) {
      float* y = product.y.floats(first_token + token, first);
      const float *sum = sums + token * kTileRows, *before = product.adds ? y : bias, scale = product.scale;
      float results[kTileRows];
      const auto finish = [&](int64_t length) {
        for (int64_t i = 0; i < length; ++i) results[i] = before[i] + scale * sum[i];
        std::copy_n(results, length, y);
      };
      count == kTileRows ? finish(kTileRows) : finish(count);
    }
  }
}

}  // namespace

void multiply_dense(std::span<const DenseProduct> products) {
  std::vector<int64_t> starts{0};
  for (const DenseProduct& product : products) {
    starts.push_back(starts.back() +
                     ceil_div(product.matrix.rows, task_rows(product)) * ceil_div(product.tokens, kTaskTokens));
  }
  parallel_for(starts.back(), [&](int64_t task) {
    const size_t index = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    run_task(products[index], task - starts[index]);
  });
}

}  // namespace packweight
