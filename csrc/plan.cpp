#include "plan.h"

#include <algorithm>
#include <cmath>

#include "tables.h"
#include "threads.h"
#include "tiling.h"

namespace packweight {

Workspace& Workspace::mine() {
  thread_local const std::unique_ptr<Workspace> workspace = std::make_unique<Workspace>();
  return *workspace;
}

// Fewer do not repay turning float8 weights into integers.
constexpr int64_t kLeastRoundedFloatTokens = 8;

Plan::Plan(const Matrix& matrix, bool exact, int64_t tokens)
    : isa(kernels()),
      matrix(matrix),
      layout(*matrix.layout),
      rounds_inputs_(!exact),
      scales_(layout.scales),
      row_bytes_used_(layout.header_bytes),
      piece_columns_(std::max<int64_t>(kPieceValues, layout.rotation)),
      grid_(grid_of(layout.codes)) {
  if (!matrix.rows || (layout.shared_words && !matrix.shared)) throw Refusal("the weight's memory was freed");
  if (layout.runs >= 0) {
    plan_mixed();
  } else if (layout.table >= 0) {
    plan_table();
  } else if (layout.codes.starts_with("uint")) {
    plan_uint();
  } else if (scales_ == Scales::divisor && exact) {
    add_run(layout.codes + " divided", layout.stored_columns);
  } else if (layout.codes == "f8_e4m3" && !exact && tokens >= kLeastRoundedFloatTokens) {
    add_run(layout.codes + " rounded", layout.stored_columns);
  } else if (layout.codes == "f8_e4m3" && !exact && tokens == 1 && scales_ != Scales::none) {
    // Without a scale most weights are subnormal, which Intel's cores multiply slowly.
    add_run(layout.codes + " tiny", layout.stored_columns);
    lift_ = 0x1p88f, unit_ = 0x1p32f;  // this keeps the sums normal and finite, for inputs from 2^-65 to 2^40
  } else {
    add_run(layout.codes, layout.stored_columns);
  }
  if (layout.order >= 0) check_order();
  if (!exact && scales_ == Scales::divisor) scales_ = Scales::reciprocal;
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

void Plan::plan_uint() {
  std::string name = layout.codes + (layout.scale_shift == 4 ? "/16" : "");
  // As an offset, a zero point would be rounded along with a float32 scale.
  if (layout.zero_points >= 0 && !rounds_inputs_) lookup_ = Lookup::less_zero_point;
  if (layout.zero_points >= 0 && rounds_inputs_) name += " with zero points";
  add_run(name, layout.stored_columns);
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
  std::fill_n(table_, sizeof table_, 0);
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
         layout.rotation == other.layout.rotation && rounds_inputs_ == other.rounds_inputs_ && lift_ == other.lift_ &&
         (!rounds_inputs_ || runs_[0].decoder->shape == other.runs_[0].decoder->shape);
}

void Plan::prepare_input(const void* x, Float type, int64_t piece, uint8_t* result, Remainders& remainders,
                         Workspace& workspace) const {
  const int64_t first = piece * piece_columns_, end = std::min(first + piece_columns_, layout.stored_columns);
  const int64_t given = std::clamp<int64_t>(layout.columns - first, 0, end - first);
  const auto byte_at = [&](int64_t column) { return input_bytes_ * column / layout.stored_columns; };
  for (int64_t at = byte_at(first), stop = byte_at(end); at < stop; at += 64) prefetch_to_write(result + at);
  float* values =
      rounds_inputs_ ? workspace.row.get<float>(end - first + kRowSlack) : reinterpret_cast<float*>(result) + first;
  if (layout.order >= 0) {
    const float* unordered = static_cast<const float*>(x);
    if (type != Float::f32) {
      isa.to_floats(x, type, layout.columns, workspace.other_row.get<float>(layout.columns));
      unordered = workspace.other_row.get<float>(layout.columns);
    }
    const int32_t* order = matrix.shared + layout.order + first;
    for (int64_t i = 0; i < given; ++i) values[i] = unordered[order[i]];
  } else {
    isa.to_floats(static_cast<const char*>(x) + first * size_of(type), type, given, values);
  }
  std::fill(values + given, values + end - first, 0.0f);
  if (layout.rotation) isa.rotate(values, end - first, layout.rotation);
  if (const float lift = lift_; lift != 1) std::for_each(values, values + end - first, [&](float& x) { x *= lift; });
  remainders.count = 0;
  if (!rounds_inputs_) return;
  for (const Run& run : runs()) {
    const int64_t from = std::max(first, run.column), to = std::min(end, run.column + run.columns);
    const CodeShape shape = run.decoder->shape;
    if (from < to) isa.round_activations(values + from - first, to - from, shape, result + run.input_at(from));
  }
  round_remainders(values, first, end, result, remainders);
}

namespace {

struct Group {
  float scale;
  int32_t run, column;

  double error() const { return double(scale) * scale; }  // of its rounding, squared
};

// Moves to the front the groups that get a second rounding, and returns how many they are. The few largest get one for
// as long as they more than double the others' error. Further ones, which cost time, get one only where the error would
// otherwise be several times that of the median group.
int choose_outliers(std::span<Group> groups) {
  constexpr double kMostGrowth = 4, kMostOverMedian = 8;
  const int count = int(groups.size()), most = std::min(Remainders::kMost, count / 2), few = std::min(8, most);
  double total = 0;
  for (const Group& group : groups) total += group.error();
  if (!most || !std::isfinite(total)) return 0;

  // Cheap bounds on the others' error and on the median settle most rows.
  const double mean = total / count, allowed = kMostGrowth * count / (count - few);
  double others = -few * mean;
  int quiet = 0;
  for (const Group& group : groups)
    others += std::min(group.error(), mean), quiet += kMostOverMedian * group.error() < mean;
  const bool has_many = quiet >= count - most;
  if (!has_many && total <= allowed * others) return 0;

  const int sorted = has_many ? most + 1 : few;
  std::ranges::partial_sort(groups, groups.begin() + sorted, std::greater{}, &Group::scale);
  others = 0;
  for (const Group& group : groups.subspan(few)) others += group.error();
  int chosen = 0;
  while (chosen < few && total > allowed * others) total -= groups[chosen++].error();
  const double limit = has_many ? kMostOverMedian * count * groups[most].error() : 0;
  while (limit && chosen < most && total > limit) total -= groups[chosen++].error();
  return chosen;
}

}  // namespace

void Plan::round_remainders(const float* values, int64_t first, int64_t end, const uint8_t* rounded,
                            Remainders& remainders) const {
  const int size = runs_[0].decoder->shape.group;
  Group all[kPieceValues / 16], *last = all;
  if ((end - first) / size > std::ssize(all)) return;  // a rotation of more values has spread any outlier
  for (int32_t index = 0; index < int32_t(run_count_); ++index) {
    const Run& run = runs_[index];
    const int64_t from = std::max(first, run.column), to = std::min(end, run.column + run.columns);
    const uint8_t* scaling = rounded + run.input_at(from) + size;
    for (int64_t column = from; column < to; column += size, scaling += rounded_bytes(size, size))
      *last++ = {reinterpret_cast<const GroupScale*>(scaling)->scale, index, int32_t(column)};
  }
  const int chosen = choose_outliers({all, last});
  for (int32_t index = 0; chosen && index < int32_t(run_count_); ++index) {
    const CodeShape shape = runs_[index].decoder->shape;
    float lost[Remainders::kMost * 32 + kRowSlack];
    Remainders::One* const ones = remainders.each + remainders.count;
    int count = 0;
    for (const Group& group : std::span(all, chosen)) {
      if (group.run != index) continue;
      const int8_t* codes = reinterpret_cast<const int8_t*>(rounded + runs_[index].input_at(group.column));
      const float* own = values + group.column - first;
      for (int i = 0; i < size; ++i) {
        const int code = shape.paired ? i / 8 * 8 + i % 2 * 4 + i % 8 / 2 : i;
        lost[count * size + i] = float(own[i] - double(codes[code]) * group.scale);
      }
      ones[count].run = index, ones[count++].column = group.column;
    }
    std::fill_n(lost + count * size, kRowSlack, 0.0f);
    alignas(4) uint8_t again[Remainders::kMost * sizeof ones->rounded];
    isa.round_activations(lost, count * size, shape, again);
    for (int i = 0, bytes = rounded_bytes(size, size); i < count; ++i)
      std::copy_n(again + i * bytes, bytes, ones[i].rounded);
    remainders.count += count;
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
  float* zeros = layout.zero_points < 0 ? nullptr : workspace.zeros[stream].get<float>((last - first) * kTileRows);
  if (zeros) isa.header_zeros(layout, bytes, first, last, zeros);
  const uint8_t* table = grid_ ? grid_ : table_;
  return {bytes + kTileRows * begin, column, columns, scales, zeros, layout.scale_shift, int(first), table};
}

const float* Plan::decode(const Run& run, const Span& span, Workspace& workspace) const {
  const Decoder& decoder = *run.decoder;
  if (!decoder.shape.group) {
    decoder.unpack(span, false, workspace.floats);
  } else {
    Span codes = span;
    codes.columns >>= lookup_ == Lookup::pair;
    // NVFP4's row scale multiplies the decoded value. Folded into the block's scale, it would round differently.
    const bool scale_last = layout.codes == "nvfp4" && layout.scales == Scales::f32;
    float ones[kTileRows];
    if (scale_last) codes.scales = std::fill_n(ones, kTileRows, 1.0f) - kTileRows;
    decoder.unpack(codes, false, workspace.codes);
    const float* table = layout.table < 0 ? nullptr : matrix.floats(layout.table);
    isa.expand(workspace.codes, codes.columns, decoder.shape, lookup_, table, span, layout.rounding, workspace.floats);
    for (int64_t i = 0; scale_last && i < span.columns * kTileRows; ++i)
      workspace.floats[i] *= span.scales[i % kTileRows];
  }
  return workspace.floats;
}

}  // namespace packweight
