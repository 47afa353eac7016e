#include <algorithm>

#include "plan.h"
#include "products.h"
#include "threads.h"
#include "tiling.h"

namespace packweight {
namespace {

void dequantize_tile(const Plan& plan, int64_t tile, const Rows& result) {
  Workspace& workspace = Workspace::mine();
  const int64_t count = std::min<int64_t>(kTileRows, plan.matrix.row_count - tile * kTileRows);
  const int64_t stride = plan.layout.stored_columns + 16;  // keeps the rows in different cache sets
  float* rows = workspace.sums.get<float>(count * stride);
  for (const Run& run : plan.runs()) {
    for (int64_t done = 0; done < run.columns; done += kFloatPanelColumns) {
      const Span span =
          plan.span(tile, run, run.column + done, std::min(kFloatPanelColumns, run.columns - done), workspace);
      transpose_words(plan.decode(run, span, workspace), 4 * kTileRows, rows + span.column, 4 * stride, span.columns,
                      count);
    }
  }
  for (int64_t row = 0; row < count; ++row)
    plan.finish_row(rows + row * stride, result.type, result.at(row), workspace);
}

}  // namespace

void dequantize(const Matrix& stack, int64_t experts, const Rows& result) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    const Plan plan(stack.expert(expert), true);
    parallel_for(stack.tile_count(), [&](int64_t tile) {
      dequantize_tile(plan, tile, result.from(expert * stack.row_count + tile * kTileRows));
    });
  }
}

// The wanted rows are copied out 16 at a time, and decoded as a small matrix of their own.
void gather_rows(const Matrix& matrix, std::span<const int64_t> rows, const Rows& result) {
  const auto outside = [&](int64_t row) { return row < 0 || row >= matrix.row_count; };
  if (!matrix.rows || std::ranges::any_of(rows, outside)) throw Refusal("no such row in the packed table");
  Layout plain = *matrix.layout;
  plain.tiled = false;
  parallel_for(ceil_div(rows.size(), kTileRows), [&](int64_t tile) {
    const int64_t first = tile * kTileRows, count = std::min<int64_t>(kTileRows, rows.size() - first);
    uint8_t* copies = Workspace::mine().panels.get<uint8_t>(count * plain.row_bytes);
    for (int64_t i = 0; i < count; ++i) copy_row(matrix, rows[first + i], copies + i * plain.row_bytes);
    dequantize_tile(Plan({&plain, copies, matrix.shared, count}, true), 0, result.from(first));
  });
}

}  // namespace packweight
