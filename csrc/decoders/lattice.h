// GGUF's IQ1, IQ2 and IQ3 types, whose codes select points of a grid. Span::table holds one word for each point
// (see tables.cpp): four bytes, or eight nibbles with values 0 to 3 in the low ones.
//
// Looking points up takes a load for each lane. A whole block of that overflows the cache of decoded instructions, so
// these decoders work in two stages (see Reading).
#pragma once

#include "decoders/block.h"
#include "tables.h"

namespace packweight {
namespace {

// The second stage, for 32 values.
template <int Points, int Group, int Zero, int Reach>
struct StagedPoints : IntegerCodes<Codes{.values = 32, .group = Group, .zero = Zero, .reach = Reach}>,
                      NeedsAllRegisters {
  struct Stage {
    U32 points[Points / 2];  // two indices of 16 bits in each word
    U32 signs;
    F32 scales[32 / Group];
  };

  static PW_INLINE const Stage& stage(const Block& b) { return *reinterpret_cast<const Stage*>(b.bytes); }
  static PW_INLINE F32 scale(const Block& b, int v) { return stage(b).scales[v / Group]; }
  // Loads bound this, so one load brings both indices of two lanes.
  static PW_INLINE U32 point(const Block& b, int n) {
    const auto* indices = reinterpret_cast<const char*>(stage(b).points + n / 2);
    return words_at([&](int lane) PW_INLINE_LAMBDA {
      const uint64_t four = in_register(load<uint64_t>(indices + lane / 2 * 8));
      const uint32_t two = lane % 2 ? in_register(four >> 32) : four;
      return reinterpret_cast<const float*>(b.span.table) + (n % 2 ? two >> 16 : two & 0xffff);
    });
  }
};

// A value is -1, 0 or 1, plus or minus 1/8. In eighths, that is a whole number. Byte n of the signs is the eighth's.
template <int Group>
struct Iq1Points : StagedPoints<4, Group, 9, 9> {
  static PW_INLINE Eight eight(const Block& b, int v) {
    const U32 raise = U32(repeat_byte(Iq1Points::stage(b).signs, v / 8)), nibbles = Iq1Points::point(b, v / 8);
    return {(nibbles << 2 & 0x18181818) | raise, (nibbles >> 2 & 0x18181818) | raise};
  }
};

// The signs of values j and j + 4 stay where they are, at bit j of the two nibbles of byte j. kIq2Nibbles is chosen so
// that flipping that bit negates the value.
template <int Group>
struct Iq2Points : StagedPoints<4, Group, zero_for(43), 43> {
  static constexpr ByteTable kTable = [] {
    int values[16] = {};
    for (int size = 0; size < 3; ++size) {
      for (int j = 0; j < 4; ++j)
        values[kIq2Nibbles[size][j]] = kIq2Sizes[size], values[kIq2Nibbles[size][j] ^ 1 << j] = -kIq2Sizes[size];
    }
    return byte_table(values, zero_for(43));
  }();

  static PW_INLINE Eight eight(const Block& b, int v) {
    const U32 signs = U32(repeat_byte(Iq2Points::stage(b).signs, v / 8)) & 0x88442211;
    const U32 nibbles = Iq2Points::point(b, v / 8) ^ signs;
    return {lookup(&kTable, nibbles & 0x0f0f0f0f), lookup(&kTable, nibbles >> 4 & 0x0f0f0f0f)};
  }
};

template <int Reach>
struct Iq3Points : StagedPoints<8, 32, zero_for(Reach), Reach> {
  static PW_INLINE Eight sizes(const Block& b, int v) {
    return {Iq3Points::point(b, v / 4), Iq3Points::point(b, v / 4 + 1)};
  }
  // Wherever a bit lies in its byte, the sum carries it to the top, and leaves no byte zero.
  static PW_INLINE Eight signs(const Block& b, int v) {
    const U32 bits = Iq3Points::stage(b).signs;
    return {U32(pick_bits(bits, v)) + 0x787c7e7f, U32(pick_bits(bits, v + 4)) + 0x01406070};
  }
  static PW_INLINE Eight eight(const Block& b, int v) {
    const Eight size = sizes(b, v), sign = signs(b, v);
    return {add_to_bytes(with_signs(size.low, sign.low), zero_for(Reach)),
            add_to_bytes(with_signs(size.high, sign.high), zero_for(Reach))};
  }
};

template <int Size, class Points>
struct Lattice : NeedsAllRegisters {
  using Staged = Points;
  using Stage = typename Points::Stage;
  static constexpr int kValues = 256, kBytes = Size;
  static constexpr CodeShape kShape = Points::kShape;
};

template <int First>
constexpr int low_then_high(int i) {
  return i % 2 * 4 * kLanes + i / 4 * 4 + First + i / 2 % 2;
}

// Indices First and First + 1 of four, from their low bytes and their high bytes.
template <int First>
PW_INLINE U32 two_points(U32 low, U32 high = U32{}) {
  return U32(permute<low_then_high<First>>(U8(low), U8(high)));
}

// Each byte holds seven signs; the eighth makes their number even.
PW_INLINE U32 with_parity(U32 signs) {
  static constexpr uint8_t kOdd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
  return signs | lookup(kOdd, (signs ^ signs >> 4) & 0x0f0f0f0f);
}

// The 32 signs of a word with four fields of seven.
PW_INLINE U32 four_sevens(U32 word) {
  const U32 pairs = (word & 0x3fff) | (word << 2 & 0x3fff0000);
  return with_parity((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

// d * (2 c + 1), for the field c of `Bits` bits at bit `at`.
template <int Bits = 4>
PW_INLINE F32 odd_scale(F32 d, U32 word, int at) {
  return d * to_float(((at ? word >> (at - 1) : word << 1) & ((2 << Bits) - 2)) | 1);
}

// d, then for each 32 values four points and a word of signs under a 4-bit scale
struct IQ2_XXS : Lattice<66, Iq2Points<32>> {
  static PW_INLINE Stage stage(const Block& b, int v) {
    const U32 points = b.word(2 + v / 4), word = b.word(6 + v / 4);
    return {{two_points<0>(points), two_points<2>(points)}, four_sevens(word), {odd_scale(b.half(0) / 8, word, 28)}};
  }
};

// d, qs[32] of 16 bits (a 9-bit point under seven signs), scales[8]
struct IQ2_XS : Lattice<74, Iq2Points<16>> {
  static constexpr int high_bytes(int i) { return i % 4 / 2 * 4 * kLanes + i / 4 * 4 + i % 2 * 2 + 1; }

  static PW_INLINE Stage stage(const Block& b, int v) {
    const U32 first = b.word(2 + v / 4), second = b.word(6 + v / 4), scales = b.word(66 + v / 128 * 4);
    const U32 sevens = U32(permute<high_bytes>(U8(first), U8(second))) >> 1 & 0x7f7f7f7f;
    const F32 d = b.half(0) / 8;
    return {{first & 0x01ff01ff, second & 0x01ff01ff},
            with_parity(sevens),
            {odd_scale(d, scales, v % 128 / 4), odd_scale(d, scales, v % 128 / 4 + 4)}};
  }
};

// d, qs[32], signs[32], qh[8], scales[8]
struct IQ2_S : Lattice<82, Iq2Points<16>> {
  static PW_INLINE Stage stage(const Block& b, int v) {
    static constexpr uint8_t kLowered[16] = {0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3};
    const U32 fields = U32(repeat_byte(b.word(66 + v / 128 * 4), v / 32 % 4)) & 0xc0300c03;
    const U32 low = b.word(2 + v / 8), high = lookup(kLowered, (fields | fields >> 4) & 0x0f0f0f0f);
    const U32 scales = b.word(74 + v / 128 * 4);
    const F32 d = b.half(0) / 8;
    return {{two_points<0>(low, high), two_points<2>(low, high)},
            b.word(34 + v / 8),
            {odd_scale(d, scales, v % 128 / 4), odd_scale(d, scales, v % 128 / 4 + 4)}};
  }
};

// d, qs[64], then for each 32 values a word of signs under a 4-bit scale
struct IQ3_XXS : Lattice<98, Iq3Points<62>> {
  static PW_INLINE Stage stage(const Block& b, int v) {
    const U32 first = b.word(2 + v / 4), second = b.word(6 + v / 4), word = b.word(66 + v / 8);
    return {{two_points<0>(first), two_points<2>(first), two_points<0>(second), two_points<2>(second)},
            four_sevens(word),
            {odd_scale(b.half(0) / 4, word, 28)}};
  }
};

// d, qs[64], qh[8], signs[32], scales[4]
struct IQ3_S : Lattice<110, Iq3Points<15>> {
  static PW_INLINE U32 four_bits(U32 words, int first) { return U32(smaller(pick_bits(words, first), U8{} + 1)); }

  static PW_INLINE Stage stage(const Block& b, int v) {
    const U32 first = b.word(2 + v / 4), second = b.word(6 + v / 4), qh = b.word(66 + v / 128 * 4);
    const U32 first_high = four_bits(qh, v % 128 / 4), second_high = four_bits(qh, v % 128 / 4 + 4);
    return {{two_points<0>(first, first_high), two_points<2>(first, first_high), two_points<0>(second, second_high),
             two_points<2>(second, second_high)},
            b.word(74 + v / 8),
            {odd_scale(b.half(0), b.word(106), v / 8)}};
  }
};

// The four lowest fields of `Bits` bits, one to a byte.
template <int Bits>
PW_INLINE U32 four_fields(U32 word) {
  constexpr uint32_t kOne = (1 << Bits) - 1, kTwo = (1 << 2 * Bits) - 1;
  const U32 pairs = (word & kTwo) | (word << (16 - 2 * Bits) & kTwo << 16);
  return (pairs & kOne * 0x00010001) | (pairs << (8 - Bits) & kOne * 0x01000100);
}

// d, qs[32], qh[8] of 16 bits: four 3-bit tops of points, a 3-bit scale, the sign of the eighth
struct IQ1_S : Lattice<50, Iq1Points<32>> {
  static PW_INLINE Stage stage(const Block& b, int v) {
    const U32 low = b.word(2 + v / 8), qh = b.from_byte(34, v / 16), high = four_fields<3>(qh);
    return {{two_points<0>(low, high), two_points<2>(low, high)},
            U32(I32(~qh << 16) >> 31) & 0x02020202,
            {odd_scale<3>(b.half(0) / 8, qh, 12)}};
  }
};

// qs[32], qh[16] (a nibble for each point: its top and the sign of the eighth), scales[4] of 16 bits (four 3-bit scales
// under a nibble of d)
struct IQ1_M : Lattice<56, Iq1Points<16>> {
  static PW_INLINE Stage stage(const Block& b, int v) {
    const U32 low = b.word(v / 8), nibbles = four_fields<4>(b.from_byte(32, v / 16)), high = nibbles & 0x07070707;
    const U32 first = b.word(48), second = b.word(52), scales = b.from_byte(48, v / 64 * 2);
    const U32 half = (first >> 12 & 15) | (first >> 24 & 0xf0) | (second >> 4 & 0xf00) | (second >> 16 & 0xf000);
    const F32 d = widen(low_halves(half)) / 8;
    return {{two_points<0>(low, high), two_points<2>(low, high)},
            ~nibbles >> 2 & 0x02020202,
            {odd_scale<3>(d, scales, v / 32 % 2 * 6), odd_scale<3>(d, scales, v / 32 % 2 * 6 + 3)}};
  }
};

}  // namespace
}  // namespace packweight
