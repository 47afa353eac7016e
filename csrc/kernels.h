// The inner loops, as a table of functions. isa.cpp fills one table for each instruction set; the code that shares
// out the work is compiled once and calls through the table that the CPU supports.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "layer_kernels.h"

namespace packweight {

// Some consecutive blocks of one tile.
struct Span {
  const uint8_t* blocks;
  int64_t column, columns;
  const float* scales;  // [step][16] from the header, starting at first_step
  const float* zeros;   // the same for zero points, which are negated
  int scale_shift, first_step;
  const uint8_t* table;  // the matrix's table as byte codes, or its type's grid
};

// What a decoder's integer codes are, and so how activations must be rounded to meet them.
struct CodeShape {
  int group;    // values that share a scale; 0 for float types
  int zero;     // the code that means zero
  int reach;    // the largest |code - zero|
  bool offset;  // the value is code * scale + offset, and `zero` only centres the sums
  bool paired;  // each eight values come in the order 0 2 4 6 1 3 5 7

  bool operator==(const CodeShape&) const = default;
};

// A group of activations rounded to 8 bits is its codes, followed by this.
struct GroupScale {
  float scale;
  uint32_t start;  // the sum that cancels the weights' zero code
  float sum;       // of the rounded values
};

// The size of one group of columns in a panel.
constexpr int64_t panel_bytes(int group) { return kTileRows * (group + 2 * sizeof(float)); }
constexpr int64_t rounded_bytes(int64_t columns, int group) { return columns / group * (group + sizeof(GroupScale)); }

// Bytes that a loop should ask memory for while it computes.
struct Upcoming {
  const uint8_t* bytes;
  int64_t count;
};

// How one token's loop reads memory. Hardware prefetchers stop at page boundaries and keep too few lines in flight for
// one core to draw its share of the bandwidth.
struct Streams {
  static constexpr int kMost = 4;
  int count;     // of places that are read at once
  int distance;  // in bytes past the next block, at which each is prefetched
};

// Sums are [token][16], and every loop adds to them.
struct Decoder {
  const char* name;
  int block_values, block_bytes;
  CodeShape shape;
  // One token (rounded, or floats for a float type) times the same columns of each stream's tile. Sums are
  // [stream][16].
  void (*gemv)(const Span* spans, const void* x, float* sums);
  // Into a panel that `gemm` or Kernels::expand reads. Float types write [column][16] floats.
  void (*unpack)(const Span& span, bool for_gemm, void* panel);
  void (*gemm)(const void* panel, int64_t columns, const uint8_t* x, int64_t x_stride, int64_t tokens, float* sums,
               Upcoming upcoming);
};

// What a code stands for when it is expanded to floats.
enum class Lookup { none, single, pair, less_zero_point };

// Rows of floats that are rounded or worked on in place may be read, up to a multiple of this, past their end.
constexpr int64_t kRowSlack = 512;

// The transposed product takes this many rows at a time. A token's inputs for them are floats, or pairs of 16-bit
// integers and then their scale.
constexpr int64_t kTurnedRows = 8 * kTileRows, kShortRowWords = kTurnedRows / 2 + 1;

// A turned panel is [kTurnedRows][columns] floats. Sums are [token][columns], and the loops add to them.
struct TransposedKernels {
  using Gemm = void (*)(float* panel, int64_t rows, const float* x, int64_t tokens, float* sums, Upcoming upcoming);

  int columns;  // it divides 32
  // A decoded tile into 16 rows of as many consecutive panels as its columns fill.
  void (*turn)(const float* tile, int64_t columns, int64_t first_row, float* panels);
  Gemm float_gemm;
  // Null where 16-bit integers are no faster than floats. `short_gemm` overwrites its panel.
  void (*round_to_shorts)(const float* values, float* result);
  Gemm short_gemm;
};

struct Kernels {
  const char* name;
  std::span<const Decoder> decoders;
  const LayerKernels& layers;
  Streams streams;

  void (*to_floats)(const void* source, Float type, int64_t count, float* result);
  void (*from_floats)(const float* source, Float type, int64_t count, void* result);
  void (*rotate)(float* values, int64_t count, int size);
  void (*round_activations)(const float* values, int64_t count, CodeShape shape, uint8_t* result);
  void (*header_scales)(const Matrix& matrix, Scales kind, const uint8_t* header, int64_t first, int64_t last,
                        float* result);
  void (*header_zeros)(const Layout& layout, const uint8_t* header, int64_t first, int64_t last, float* result);
  // An unpacked panel of `codes` codes to [column][16] floats, exactly as the format defines them.
  void (*expand)(const void* panel, int64_t codes, CodeShape shape, Lookup lookup, const float* table, const Span& span,
                 Float rounding, float* result);
  void (*float_gemm)(const float* panel, int64_t depth, const float* x, int64_t x_stride, int64_t tokens, float* sums);
  TransposedKernels transposed;

  uint32_t (*read_memory)(const uint8_t* bytes, int64_t count);
  int64_t (*run_dots)(int64_t rounds);  // returns the operations done
};

// The tables that this CPU can run, best first, and the one in use.
std::vector<const Kernels*> available_kernels();
const Kernels& kernels();
void use_kernels(std::string_view name);

}  // namespace packweight
