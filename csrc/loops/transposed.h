// Tokens times a turned panel, [row][kTurnedColumns], for the transposed product.
#pragma once

#include "loops/float_gemm.h"

namespace packweight {
namespace {

// With one vector to a row, each multiplication would need a load of its own.
constexpr int kTurnedSlices = kSlices > 1 ? kSlices : 2, kTurnedColumns = kTurnedSlices * kLanes;

// Each round moves one bit of an element's lane number into its vector's number.
PW_INLINE void transpose(F32 (&square)[kLanes]) {
  PW_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    F32 next[kLanes];
    PW_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = permute<even_place>(square[2 * i], square[2 * i + 1]);
      next[kLanes / 2 + i] = permute<odd_place>(square[2 * i], square[2 * i + 1]);
    }
    PW_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

void turn(const float* tile, int64_t columns, int64_t first_row, float* panels) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t within = column % kTurnedColumns;
    float* rows = panels + (column - within) * kTurnedRows + first_row * kTurnedColumns + within;
    for (int row = 0; row < kTileRows; row += kLanes) {
      F32 square[kLanes];
      PW_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<F32>(tile + (column + i) * kTileRows + row);
      transpose(square);
      PW_UNROLL for (int i = 0; i < kLanes; ++i) store(rows + (row + i) * kTurnedColumns, square[i]);
    }
  }
}

template <int Tokens>
__attribute__((noinline)) void turned_batch(const F32* panel, int64_t rows, const float* x, F32* sums) {
  F32 totals[Tokens][kTurnedSlices] = {};
  _Pragma("GCC unroll 2") for (int64_t row = 0; row < rows; ++row) {
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      const F32 value = splat(x[t * kTurnedRows + row]);
      PW_UNROLL for (int i = 0; i < kTurnedSlices; ++i) {
        totals[t][i] = fma(panel[row * kTurnedSlices + i], value, totals[t][i]);
      }
    }
  }
  PW_UNROLL for (int i = 0; i < Tokens * kTurnedSlices; ++i) sums[i] += totals[i / kTurnedSlices][i % kTurnedSlices];
}

// Calls run(count, first) for each batch of tokens, and spreads the requests for `upcoming` among them.
PW_INLINE void while_fetching(int64_t tokens, Upcoming upcoming, auto run) {
  const int64_t bytes_per_token = ceil_div(upcoming.count, tokens);
  int64_t asked = 0;
  in_batches<kFloatTokens>(0, tokens, [&](auto count, int64_t first) PW_INLINE_LAMBDA {
    for (; asked < (first + count) * bytes_per_token; asked += 64) __builtin_prefetch(upcoming.bytes + asked, 0, 2);
    run(count, first);
  });
}

void turned_gemm(float* panel, int64_t rows, const float* x, int64_t tokens, float* sums, Upcoming upcoming) {
  while_fetching(tokens, upcoming, [&](auto count, int64_t first) PW_INLINE_LAMBDA {
    turned_batch<count>(reinterpret_cast<const F32*>(panel), rows, x + first * kTurnedRows,
                        reinterpret_cast<F32*>(sums) + first * kTurnedSlices);
  });
}

#ifdef PW_HAS_SHORT_DOT

// Both sides are scaled to this Euclidean length, so that no value overflows 16 bits and no sum of their products 32.
constexpr float kShortLength = 32767;

// Values that are divided by the largest of them can be squared whatever their size. NaN stays NaN in the length.
PW_INLINE F32 inverse(F32 largest) { return 1 / larger(largest, splat(0x1p-126f)); }
PW_INLINE F32 length_of(F32 squares) {
  PW_UNROLL for (int lane = 0; lane < kLanes; ++lane) squares[lane] = __builtin_sqrtf(squares[lane]);
  return squares;
}
PW_INLINE F32 to_short_length(F32 length) { return kShortLength / larger(length, splat(0x1p-30f)); }

// The nearest integers, two to a word. The addition leaves each in the low bits of its float.
PW_INLINE U32 short_pairs(F32 low, F32 high) { return (U32(low + 0x1.8p23f) & 0xffff) | U32(high + 0x1.8p23f) << 16; }

void round_to_shorts(const float* values, float* result) {
  F32 x[kTurnedRows / kLanes], most{}, squares{};
  std::memcpy(x, values, sizeof x);
  for (const F32& each : x) most = larger(most, magnitude(each));
  const F32 unit = inverse(splat(reduce(most, Larger{})));
  for (F32& each : x) each *= unit, squares = fma(each, each, squares);
  const F32 length = splat(__builtin_sqrtf(reduce(squares, Add{}))), factor = to_short_length(length);
  for (int i = 0; i < kTurnedRows / kLanes; i += 2) {
    const F32 even = permute<even_place>(x[i], x[i + 1]), odd = permute<odd_place>(x[i], x[i + 1]);
    store(result + i / 2 * kLanes, short_pairs(even * factor, odd * factor));
  }
  result[kTurnedRows / 2] = length[0] / kShortLength / unit[0];
}

// In place: each two rows become one of pairs. Returns the columns' scales.
PW_INLINE F32 round_columns(F32* column, int64_t rows) {
  const auto at = [&](int64_t row) -> F32& { return column[row * kTurnedSlices]; };
  const int64_t padded = round_up(rows, 4);
  for (int64_t row = rows; row < padded; ++row) at(row) = F32{};
  F32 most[4] = {}, squares[4] = {};
  for (int64_t row = 0; row < padded; row += 4) {
    PW_UNROLL for (int i = 0; i < 4; ++i) most[i] = larger(most[i], magnitude(at(row + i)));
  }
  const F32 unit = inverse(larger(larger(most[0], most[1]), larger(most[2], most[3])));
  for (int64_t row = 0; row < padded; row += 4) {
    PW_UNROLL for (int i = 0; i < 4; ++i) at(row + i) *= unit, squares[i] = fma(at(row + i), at(row + i), squares[i]);
  }
  const F32 length = length_of(squares[0] + squares[1] + squares[2] + squares[3]), factor = to_short_length(length);
  for (int64_t row = 0; row < padded; row += 2) at(row / 2) = F32(short_pairs(at(row) * factor, at(row + 1) * factor));
  return length / kShortLength / unit;
}

template <int Tokens>
__attribute__((noinline)) void short_batch(const U32* panel, const F32* scales, int64_t pairs, const float* x,
                                           F32* sums) {
  I32 totals[Tokens][kTurnedSlices] = {};
  _Pragma("GCC unroll 2") for (int64_t pair = 0; pair < pairs; ++pair) {
    PW_UNROLL for (int t = 0; t < Tokens; ++t) {
      const U32 two = splat(load<uint32_t>(x + t * kShortRowWords + pair));
      PW_UNROLL for (int i = 0; i < kTurnedSlices; ++i) {
        totals[t][i] = short_dot(totals[t][i], panel[pair * kTurnedSlices + i], two);
      }
    }
  }
  PW_UNROLL for (int t = 0; t < Tokens; ++t) {
    const F32 scale = splat(x[t * kShortRowWords + kTurnedRows / 2]);
    PW_UNROLL for (int i = 0; i < kTurnedSlices; ++i) {
      F32& sum = sums[t * kTurnedSlices + i];
      sum = fma(to_float(totals[t][i]) * scales[i], scale, sum);
    }
  }
}

void short_gemm(float* panel, int64_t rows, const float* x, int64_t tokens, float* sums, Upcoming upcoming) {
  F32 scales[kTurnedSlices];
  for (int i = 0; i < kTurnedSlices; ++i) scales[i] = round_columns(reinterpret_cast<F32*>(panel) + i, rows);
  while_fetching(tokens, upcoming, [&](auto count, int64_t first) PW_INLINE_LAMBDA {
    short_batch<count>(reinterpret_cast<const U32*>(panel), scales, ceil_div(rows, 2), x + first * kShortRowWords,
                       reinterpret_cast<F32*>(sums) + first * kTurnedSlices);
  });
}

constexpr TransposedKernels kTransposed{kTurnedColumns, turn, turned_gemm, round_to_shorts, short_gemm};
#else
constexpr TransposedKernels kTransposed{kTurnedColumns, turn, turned_gemm, nullptr, nullptr};
#endif

}  // namespace
}  // namespace packweight
