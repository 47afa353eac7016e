// GGUF's IQ1, IQ2 and IQ3 types, whose codes select points of a grid. Span::table holds one word for each point
// (see tables.cpp), so that one gather fetches it: four bytes, or eight nibbles with values 0 to 3 in the low ones.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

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

template <int Size, int Group, int Reach>
struct SignedGrid : SignedCodes<Codes{.values = 256, .bytes = Size, .group = Group, .reach = Reach}>,
                    NeedsAllRegisters {
  static PW_INLINE U32 signed_codes(U32 sizes, U32 signs, int first_sign) {
    return add_to_bytes(negate_where(spread_bits(signs, first_sign), sizes), zero_for(Reach));
  }
  static PW_INLINE F32 odd_scale(const Block& b, U32 nibble) { return b.half(0) * to_float(2 * (nibble & 15) + 1); }
};

// A nibble is 0, 2 or 4 for the three sizes, which leaves its lowest bit for the sign.
template <int Size, int Group>
struct Iq2 : SignedGrid<Size, Group, 43> {
  static PW_INLINE Eight point_codes(const Block& b, U32 point, U32 signs, int first_sign) {
    static constexpr ByteTable kValues = byte_table({8, -8, 25, -25, 43, -43}, zero_for(43));
    const U32 nibbles = gather(b.span.table, point);
    const auto four = [&](int half) PW_INLINE_LAMBDA {
      const U32 negative = U32(smaller(pick_bits(signs, first_sign + 4 * half), U8{} + 1));
      return lookup(&kValues, (nibbles >> 4 * half & 0x0f0f0f0f) | negative);
    };
    return {four(0), four(1)};
  }
};

// d, then for each 32 values four points and a word of signs under a 4-bit scale
struct IQ2_XXS : Iq2<66, 32> {
  static PW_INLINE Eight eight(const Block& b, int v) {
    return point_codes(b, b.byte(2 + v / 32 * 8, v % 32 / 8), four_sevens(b.word(6 + v / 32 * 8)), v % 32);
  }
  static PW_INLINE F32 scale(const Block& b, int v) { return odd_scale(b, b.word(6 + v / 32 * 8) >> 28) * 0.125f; }
};

// d, qs[32] of 16 bits (a 9-bit point under seven signs), scales[8]
struct IQ2_XS : Iq2<74, 16> {
  static PW_INLINE Eight eight(const Block& b, int v) {
    const U32 two = b.word(2 + v / 16 * 4);
    const int shift = v / 8 % 2 * 16;
    return point_codes(b, two >> shift & 511, with_parity(two >> 9 & 0x007f007f), shift);
  }
  static PW_INLINE F32 scale(const Block& b, int v) {
    return odd_scale(b, b.from_byte(66, v / 32) >> v / 16 % 2 * 4) * 0.125f;
  }
};

// d, qs[32], signs[32], qh[8], scales[8]
struct IQ2_S : Iq2<82, 16> {
  static PW_INLINE Eight eight(const Block& b, int v) {
    const U32 point = b.byte(2, v / 8) | (b.word(66 + v / 128 * 4) >> v % 128 / 8 * 2 & 3) << 8;
    return point_codes(b, point, b.word(34 + v / 32 * 4), v % 32);
  }
  static PW_INLINE F32 scale(const Block& b, int v) {
    return odd_scale(b, b.from_byte(74, v / 32) >> v / 16 % 2 * 4) * 0.125f;
  }
};

// d, qs[64], then for each 32 values a word of signs under a 4-bit scale
struct IQ3_XXS : SignedGrid<98, 32, 62> {
  static PW_INLINE U32 codes(const Block& b, int v) {
    return signed_codes(gather(b.span.table, b.byte(2, v / 4)), four_sevens(b.word(66 + v / 32 * 4)), v % 32);
  }
  static PW_INLINE F32 scale(const Block& b, int v) { return odd_scale(b, b.word(66 + v / 32 * 4) >> 28) * 0.25f; }
};

// d, qs[64], qh[8], signs[32], scales[4]
struct IQ3_S : SignedGrid<110, 32, 15> {
  static PW_INLINE U32 codes(const Block& b, int v) {
    const U32 point = b.byte(2, v / 4) | (b.word(66 + v / 128 * 4) >> v % 128 / 4 & 1) << 8;
    return signed_codes(gather(b.span.table, point), b.word(74 + v / 32 * 4), v % 32);
  }
  static PW_INLINE F32 scale(const Block& b, int v) { return odd_scale(b, b.word(106) >> v / 32 * 4); }
};

// A value is -1, 0 or 1, plus or minus 1/8. In eighths, that is a whole number.
template <int Size, int Group>
struct Iq1 : IntegerCodes<Codes{.values = 256, .bytes = Size, .group = Group, .zero = 9, .reach = 9}>,
             NeedsAllRegisters {
  static PW_INLINE Eight point_codes(const Block& b, U32 point, U32 lowered_in_top_bit) {
    const U32 raise = U32(I32(~lowered_in_top_bit) >> 31) & 0x02020202;
    const U32 nibbles = gather(b.span.table, point);
    return {(nibbles << 2 & 0x18181818) | raise, (nibbles >> 2 & 0x18181818) | raise};
  }
};

// d, qs[32], qh[8] of 16 bits: four 3-bit tops of points, a 3-bit scale, the sign of the eighth
struct IQ1_S : Iq1<50, 32> {
  static PW_INLINE U32 qh(const Block& b, int v) { return b.from_byte(34, v / 32 * 2); }
  static PW_INLINE Eight eight(const Block& b, int v) {
    return point_codes(b, b.byte(2, v / 8) | (qh(b, v) >> v % 32 / 8 * 3 & 7) << 8, qh(b, v) << 16);
  }
  static PW_INLINE F32 scale(const Block& b, int v) { return b.half(0) * 0.125f * to_float((qh(b, v) >> 11 & 14) + 1); }
};

// qs[32], qh[16] (a nibble for each point: its top and the sign of the eighth), scales[4] of 16 bits (four 3-bit scales
// under a nibble of d)
struct IQ1_M : Iq1<56, 16> {
  static PW_INLINE Eight eight(const Block& b, int v) {
    const U32 nibble = b.word(32 + v / 64 * 4) >> v % 64 / 8 * 4;
    return point_codes(b, b.byte(0, v / 8) | (nibble & 7) << 8, nibble << 28);
  }
  static PW_INLINE F32 scale(const Block& b, int v) {
    const U32 low = b.word(48), high = b.word(52);
    const U32 d = (low >> 12 & 15) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000);
    const U32 three_bits = b.from_byte(48, v / 64 * 2) >> v % 64 / 16 * 3 & 7;
    return widen(low_halves(d)) * 0.125f * to_float(2 * three_bits + 1);
  }
};

}  // namespace
}  // namespace packweight
