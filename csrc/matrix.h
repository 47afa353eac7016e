// Packed matrices and dense rows, as the kernels see them. formats/layout.py defines the layout and checks its sizes.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace packweight {

// A tile interleaves 16 rows: the field of `width` bytes at `offset` of row `lane` is at 16 * offset + width * lane.
constexpr int kTileRows = 16;

// Becomes a PackweightError.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Float { f32, f16, bf16 };
// The last three are quicker ways to decode the three before, which the fast mode takes.
enum class Scales { none, f32, f16, bf16, nested, squared, divisor, nested_usual, squared_unrounded, reciprocal };

constexpr int64_t size_of(Float type) { return type == Float::f32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }

struct Layout {
  std::string codes;
  int64_t columns, stored_columns, header_bytes, row_bytes;
  int block_bytes, odd_offset;
  Scales scales;
  int scale_shift, nested_shift;  // column >> shift numbers a column's scale, or its nested factor
  int64_t factor_count;
  int64_t zero_points;  // the word of the header where they start, or -1
  Float rounding;
  int rotation;
  bool tiled;
  // Where each section of the shared words starts, or -1.
  int64_t table, nested_map, step_units, runs, order, shared_words;
};

struct Matrix {
  const Layout* layout;
  const uint8_t* rows;
  const int32_t* shared;
  int64_t row_count;

  Matrix expert(int64_t index) const {
    return {layout, rows + index * row_count * layout->row_bytes, shared + index * layout->shared_words, row_count};
  }
  int64_t tile_count() const { return ceil_div(row_count, kTileRows); }
  bool is_interleaved(int64_t tile) const { return layout->tiled && tile < row_count / kTileRows; }
  const float* floats(int64_t section) const { return reinterpret_cast<const float*>(shared + section); }
};

struct Rows {
  void* data;
  Float type;
  int64_t stride;
  const int32_t* picks = nullptr;  // if set, row i is picks[i]

  void* at(int64_t row, int64_t column = 0) const {
    return static_cast<char*>(data) + ((picks ? picks[row] : row) * stride + column) * size_of(type);
  }
  Rows from(int64_t row) const { return picks ? Rows{data, type, stride, picks + row} : Rows{at(row), type, stride}; }
  float* floats(int64_t row, int64_t column = 0) const { return static_cast<float*>(at(row, column)); }
  bool operator==(const Rows&) const = default;
};

// A dense matrix or a stack of them, read where it lies. Strides count values.
struct Dense {
  const void* data = nullptr;
  Float type = Float::f32;
  int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 1, expert_stride = 0;

  const void* at(int64_t row, int64_t column = 0) const {
    return static_cast<const char*>(data) + (row * row_stride + column * column_stride) * size_of(type);
  }
  Dense expert(int64_t index) const {
    Dense one = *this;
    one.data = static_cast<const char*>(data) + index * expert_stride * size_of(type);
    return one;
  }
};

}  // namespace packweight
