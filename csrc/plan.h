// How one matrix is read during one call: its decoders, its tables and the form that its inputs take.
#pragma once

#include "kernels.h"
#include "scratch.h"

namespace packweight {

// Columns that one decoder reads. Only EXL2 has more than one run.
struct Run {
  const Decoder* decoder;
  int64_t column, columns;
  int64_t row_offset, input_offset;  // in bytes

  // Where a column's group starts in a row of rounded inputs.
  int64_t input_at(int64_t at) const { return input_offset + rounded_bytes(at - column, decoder->shape.group); }
};

// Floats are decoded this many columns at a time: a whole number of blocks of any type, and 16 KB for a tile.
constexpr int64_t kFloatPanelColumns = 256;

// A group with an outlier rounds its other values to nothing. What the rounding has lost is then rounded again, and
// multiplied as well.
struct Remainders {
  static constexpr int kMost = 64;
  struct One {
    int32_t run, column;
    alignas(4) uint8_t rounded[rounded_bytes(32, 32)];
  };

  int32_t count;
  One each[kMost];
};

// A thread's buffers.
struct Workspace {
  alignas(64) uint8_t codes[40 << 10];
  alignas(64) float floats[kFloatPanelColumns * kTileRows];
  Scratch tiles[Streams::kMost], scales[Streams::kMost], zeros[Streams::kMost], row, other_row, sums, panels;

  static Workspace& mine();
};

class Plan {
 public:
  // Checks the parts of the matrix that steer addresses, so that no bytes can lead a kernel out of bounds.
  // Nothing is kept between calls: FSDP2 frees and refills a weight's memory, so an address says nothing of what lies
  // there. The work is one pass over the shared words, whatever the number of rows.
  Plan(const Matrix& matrix, bool exact, int64_t tokens = 1);

  const Kernels& isa;
  const Matrix matrix;
  const Layout& layout;

  bool rounds_inputs() const { return rounds_inputs_; }
  std::span<const Run> runs() const { return {runs_, run_count_}; }
  // The size of a prepared input row.
  int64_t input_bytes() const { return input_bytes_; }
  // What the sums of products are multiplied by.
  float unit() const { return unit_; }
  bool takes_same_inputs(const Plan& other) const;

  // A row of inputs is prepared in pieces that do not depend on each other.
  int64_t piece_count() const { return ceil_div(layout.stored_columns, piece_columns_); }
  // Puts a piece of a row into the stored order and basis, rounded if the plan rounds.
  void prepare_input(const void* x, Float type, int64_t piece, uint8_t* result, Remainders& remainders,
                     Workspace& workspace) const;
  // The way back, for stored_columns floats, which it overwrites.
  void finish_row(float* stored, Float type, void* result, Workspace& workspace) const;

  // Where a column's block starts in a row.
  int64_t row_offset(const Run& run, int64_t column) const;
  // These columns of a tile, valid until the workspace's next span for this stream.
  Span span(int64_t tile, const Run& run, int64_t column, int64_t columns, Workspace& workspace, int stream = 0) const;
  // Exact values, [column][16], in the workspace. The plan must not round, and the span must fit a float panel.
  const float* decode(const Run& run, const Span& span, Workspace& workspace) const;

 private:
  void add_run(std::string_view decoder, int64_t columns);
  void plan_uint();
  void plan_table();
  void plan_mixed();
  void check_order() const;
  void round_remainders(const float* values, int64_t first, int64_t end, const uint8_t* rounded,
                        Remainders& remainders) const;

  Run runs_[6];
  size_t run_count_ = 0;
  bool rounds_inputs_;
  Scales scales_;
  Lookup lookup_ = Lookup::none;
  int64_t input_bytes_ = 0, row_bytes_used_, piece_columns_;
  float unit_ = 1, lift_ = 1;  // the inputs are multiplied by `lift_`
  const uint8_t* grid_;
  uint8_t table_[512];
};

}  // namespace packweight
