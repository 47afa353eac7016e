#include "tiling.h"

#include <cstring>

#include "threads.h"

namespace packweight {
namespace {

// Calls visit(offset, count, width) for each stretch of fields of one width in bytes [begin, end) of a row.
void for_each_stretch(const Layout& layout, int64_t begin, int64_t end, auto visit) {
  const int odd_width = layout.block_bytes % 4;
  if (odd_width) {
    for (int64_t odd = std::max(begin, layout.header_bytes) + layout.odd_offset; odd < end; odd += layout.block_bytes) {
      if (odd > begin) visit(begin, (odd - begin) / 4, 4);
      visit(odd, 1, odd_width);
      begin = odd + odd_width;
    }
  }
  if (end > begin) visit(begin, (end - begin) / 4, 4);
}

void copy_odd_field(uint8_t* to, const uint8_t* from, int width) {
  width == 2 ? std::memcpy(to, from, 2) : std::memcpy(to, from, 1);
}

}  // namespace

void transpose_words(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows,
                     int64_t columns) {
  using Four = uint32_t __attribute__((vector_size(16)));
  const auto source = [&](int64_t i, int64_t j) { return static_cast<const char*>(from) + i * from_stride + 4 * j; };
  const auto target = [&](int64_t i, int64_t j) { return static_cast<char*>(to) + j * to_stride + 4 * i; };
  if (rows < 4 || columns < 4) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) std::memcpy(target(i, j), source(i, j), 4);
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 4) {
      const int64_t i = std::min(row, rows - 4), j = std::min(column, columns - 4);  // the last squares overlap
      Four in[4];
      for (int k = 0; k < 4; ++k) std::memcpy(in + k, source(i + k, j), 16);
      const Four a = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5),
                 b = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7);
      const Four c = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5),
                 d = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
      const Four out[4] = {__builtin_shufflevector(a, c, 0, 1, 4, 5), __builtin_shufflevector(a, c, 2, 3, 6, 7),
                           __builtin_shufflevector(b, d, 0, 1, 4, 5), __builtin_shufflevector(b, d, 2, 3, 6, 7)};
      for (int k = 0; k < 4; ++k) std::memcpy(target(i, j + k), out + k, 16);
    }
  }
}

void interleave(const Layout& layout, const uint8_t* rows, int row_count, int64_t begin, int64_t end, uint8_t* tile) {
  const int64_t stride = layout.row_bytes;
  if (row_count < kTileRows) std::memset(tile + kTileRows * begin, 0, kTileRows * (end - begin));
  for_each_stretch(layout, begin, end, [&](int64_t offset, int64_t count, int width) {
    uint8_t* fields = tile + kTileRows * offset;
    if (width == 4) return transpose_words(rows + offset, stride, fields, 4 * kTileRows, row_count, count);
    for (int lane = 0; lane < row_count; ++lane)
      copy_odd_field(fields + lane * width, rows + lane * stride + offset, width);
  });
}

void copy_row(const Matrix& matrix, int64_t row, uint8_t* result) {
  const Layout& layout = *matrix.layout;
  const int64_t lane = row % kTileRows;
  const uint8_t* tile = matrix.rows + (row - lane) * layout.row_bytes;
  if (!matrix.is_interleaved(row / kTileRows)) {
    std::memcpy(result, tile + lane * layout.row_bytes, layout.row_bytes);
    return;
  }
  for_each_stretch(layout, 0, layout.row_bytes, [&](int64_t offset, int64_t count, int width) {
    const uint8_t* field = tile + kTileRows * offset + lane * width;
    if (width != 4) return copy_odd_field(result + offset, field, width);
    for (int64_t i = 0; i < count; ++i) std::memcpy(result + offset + 4 * i, field + 4 * kTileRows * i, 4);
  });
}

void rearrange(const Matrix& stack, int64_t experts, uint8_t* result) {
  if (!stack.rows) throw Refusal("the weight's memory was freed");
  const Layout& layout = *stack.layout;
  const int64_t tiles = stack.tile_count(), stride = layout.row_bytes;
  parallel_for(experts * tiles, [&](int64_t index) {
    const Matrix matrix = stack.expert(index / tiles);
    const int64_t first = index % tiles * kTileRows, count = std::min<int64_t>(kTileRows, matrix.row_count - first);
    const uint8_t* source = matrix.rows + first * stride;
    uint8_t* target = result + (source - stack.rows);
    if (!layout.tiled && count == kTileRows) return interleave(layout, source, kTileRows, 0, stride, target);
    for (int64_t row = 0; row < count; ++row) copy_row(matrix, first + row, target + row * stride);
  });
}

}  // namespace packweight
