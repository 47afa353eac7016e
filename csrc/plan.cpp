#include "plan.h"

#include <algorithm>

#include "tables.h"
#include "tiling.h"

namespace packweight {

Workspace& Workspace::mine() {
  thread_local const std::unique_ptr<Workspace> workspace = std::make_unique<Workspace>();
  return *workspace;
}

Plan::Plan(const Matrix& matrix, bool exact)
    : isa(kernels()),
      matrix(matrix),
      layout(*matrix.layout),
      rounds_inputs_(!exact),
      scales_(layout.scales),
      row_bytes_used_(layout.header_bytes),
      grid_(grid_of(layout.codes)) {
  if (!matrix.rows || (layout.shared_words && !matrix.shared)) throw Refusal("the weight's memory was freed");
  if (layout.runs >= 0) {
    plan_mixed();
  } else if (layout.table >= 0) {
    plan_table();
  } else {
    add_run(layout.codes, layout.stored_columns);
  }
  if (layout.order >= 0) check_order();
  if (!exact && scales_ == Scales::squared) scales_ = Scales::squared_unrounded;
  if (!exact && scales_ == Scales::nested && is_usual_nested_map(matrix.floats(layout.nested_map)))
    scales_ = Scales::nested_usual;
  // The padding keeps rows whose length is a power of two from competing for the same cache sets.
  input_bytes_ = round_up(rounds_inputs_ ? input_bytes_ : 4 * layout.stored_columns, 64) | 64;
}

void Plan::add_run(std::string_view name, int64_t columns) {
  const auto decoder = std::ranges::find_if(isa.decoders, [&](const Decoder& each) { return name == each.name; });
  if (decoder == isa.decoders.end()) throw Refusal("no decoder for " + std::string(name));
  const int64_t column = run_count_ ? runs_[run_count_ - 1].column + runs_[run_count_ - 1].columns : 0;
  const Run& run = runs_[run_count_++] = {&*decoder, column, columns, row_bytes_used_, input_bytes_};
  row_bytes_used_ = row_offset(run, column + columns);
  if (columns < 0 || column + columns > layout.stored_columns || row_bytes_used_ > layout.row_bytes) {
    throw Refusal("the weight's blocks do not fit its rows");
  }
  rounds_inputs_ &= decoder->shape.group > 0;
  if (rounds_inputs_) input_bytes_ += rounded_bytes(columns, decoder->shape.group);
}

void Plan::plan_table() {
  const bool pairs = layout.codes.starts_with("pair");
  const int code_bits = (layout.codes.back() - '0') * (pairs ? 2 : 1);
  if (!rounds_inputs_) {
    lookup_ = pairs ? Lookup::pair : Lookup::single;
    return add_run("uint" + std::to_string(code_bits), layout.stored_columns);
  }
  const float* table = matrix.floats(layout.table);
  const bool mirrored = code_bits == 8 && is_mirrored(table);
  add_run(mirrored ? "mirrored4" : layout.codes, layout.stored_columns);
  CodeShape shape = runs_[0].decoder->shape;
  if (mirrored) shape.zero = 0;  // its decoder adds the zero code after the signs
  unit_ = round_table(table, mirrored ? 64 : 1 << code_bits, shape, table_);
}

void Plan::plan_mixed() {
  const int32_t* blocks = matrix.shared + layout.runs;
  int64_t total = 0;
  for (std::string_view name : {"uint8/16", "uint6/16", "uint5/16", "uint4/16", "uint3/16", "uint2/16"}) {
    const int64_t columns = int64_t{32} * *blocks++;
    if (columns) add_run(layout.scale_shift == 4 ? name : name.substr(0, 5), columns);
    total += columns;
  }
  if (total != layout.stored_columns) throw Refusal("the weight's runs do not cover its columns");
}

void Plan::check_order() const {
  const int32_t *order = matrix.shared + layout.order, columns = int32_t(layout.columns);
  int outside = 0;
  for (int32_t i = 0; i < columns; ++i) outside |= (order[i] < 0) | (order[i] >= columns);
  if (outside) throw Refusal("the weight's input order names a column that it does not have");
}

bool Plan::takes_same_inputs(const Plan& other) const {
  return run_count_ == 1 && other.run_count_ == 1 && layout.order < 0 && other.layout.order < 0 &&
         layout.columns == other.layout.columns && layout.stored_columns == other.layout.stored_columns &&
         layout.rotation == other.layout.rotation && rounds_inputs_ == other.rounds_inputs_ &&
         (!rounds_inputs_ || runs_[0].decoder->shape == other.runs_[0].decoder->shape);
}

void Plan::prepare_input(const void* x, Float type, uint8_t* result, Workspace& workspace) const {
  float* row =
      rounds_inputs_ ? workspace.row.get<float>(layout.stored_columns + kRowSlack) : reinterpret_cast<float*>(result);
  if (layout.order >= 0) {
    float* unordered = workspace.other_row.get<float>(layout.columns);
    isa.to_floats(x, type, layout.columns, unordered);
    const int32_t* order = matrix.shared + layout.order;
    for (int64_t i = 0; i < layout.columns; ++i) row[i] = unordered[order[i]];
  } else {
    isa.to_floats(x, type, layout.columns, row);
  }
  std::fill(row + layout.columns, row + layout.stored_columns, 0.0f);
  if (layout.rotation) isa.rotate(row, layout.stored_columns, layout.rotation);
  if (!rounds_inputs_) return;
  for (const Run& run : runs()) {
    isa.round_activations(row + run.column, run.columns, run.decoder->shape, result + run.input_offset);
  }
}

void Plan::finish_row(float* stored, Float type, void* result, Workspace& workspace) const {
  if (layout.rotation) isa.rotate(stored, layout.stored_columns, layout.rotation);
  if (layout.order >= 0) {
    float* unordered = workspace.other_row.get<float>(layout.columns);
    const int32_t* order = matrix.shared + layout.order;
    for (int64_t i = 0; i < layout.columns; ++i) unordered[order[i]] = stored[i];
    stored = unordered;
  }
  isa.from_floats(stored, type, layout.columns, result);
}

int64_t Plan::row_offset(const Run& run, int64_t column) const {
  const uint32_t codes = uint32_t(column - run.column) >> (lookup_ == Lookup::pair);
  return run.row_offset + int64_t{codes / run.decoder->block_values} * run.decoder->block_bytes;
}

Span Plan::span(int64_t tile, const Run& run, int64_t column, int64_t columns, Workspace& workspace, int stream) const {
  const int64_t begin = row_offset(run, column);
  const uint8_t* bytes = matrix.rows + tile * kTileRows * layout.row_bytes;
  if (!matrix.is_interleaved(tile)) {
    uint8_t* copy = workspace.tiles[stream].get<uint8_t>(kTileRows * layout.row_bytes);
    const int rows = int(std::min<int64_t>(kTileRows, matrix.row_count - tile * kTileRows));
    interleave(layout, bytes, rows, 0, layout.header_bytes, copy);
    interleave(layout, bytes, rows, begin, row_offset(run, column + columns), copy);
    bytes = copy;
  }
  const int64_t first = column >> layout.scale_shift, last = ((column + columns - 1) >> layout.scale_shift) + 1;
  float* scales = workspace.scales[stream].get<float>((last - first) * kTileRows);
  isa.header_scales(matrix, scales_, bytes, first, last, scales);
  return {bytes + kTileRows * begin, column, columns, scales, layout.scale_shift, int(first), grid_ ? grid_ : table_};
}

const float* Plan::decode(const Run& run, const Span& span, Workspace& workspace) const {
  const Decoder& decoder = *run.decoder;
  if (!decoder.shape.group) {
    decoder.unpack(span, false, workspace.floats);
  } else {
    Span codes = span;
    codes.columns >>= lookup_ == Lookup::pair;
    // NVFP4's row scale multiplies the decoded value. Folded into the block's scale, it would round differently.
    const bool scale_last = layout.codes == "nvfp4" && layout.scales != Scales::none;
    float ones[kTileRows];
    if (scale_last) codes.scales = std::fill_n(ones, kTileRows, 1.0f) - kTileRows;
    decoder.unpack(codes, false, workspace.codes);
    const float* table = lookup_ == Lookup::none ? nullptr : matrix.floats(layout.table);
    isa.expand(workspace.codes, codes.columns, decoder.shape, lookup_, table, span, layout.rounding, workspace.floats);
    for (int64_t i = 0; scale_last && i < span.columns * kTileRows; ++i)
      workspace.floats[i] *= span.scales[i % kTileRows];
  }
  return workspace.floats;
}

}  // namespace packweight
