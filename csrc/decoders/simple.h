// GGUF's types with one float16 scale to a block.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

// d, qs[16]
struct Q4_0 : IntegerCodes<Codes{.values = 32, .bytes = 18, .zero = 8, .reach = 8}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 16>(2, v); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(0); }
};

// d, m, qs[16]
struct Q4_1 : IntegerCodes<Codes{.values = 32, .bytes = 20, .reach = 15, .offset = true}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 16>(4, v); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.low_half(0); }
  static PW_INLINE F32 offset(const Block& b, int) { return b.high_half(0); }
};

PW_INLINE U32 five_bit_codes(const Block& b, int qh, int v) {
  return b.plane<4, 16>(qh + 4, v) | (spread_bits(b.word(qh), v) & 0x10101010);
}

// d, qh[4], qs[16]
struct Q5_0 : IntegerCodes<Codes{.values = 32, .bytes = 22, .zero = 16, .reach = 16}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return five_bit_codes(b, 2, v); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(0); }
};

// d, m, qh[4], qs[16]
struct Q5_1 : IntegerCodes<Codes{.values = 32, .bytes = 24, .zero = 16, .reach = 16, .offset = true}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return five_bit_codes(b, 4, v); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.low_half(0); }
  static PW_INLINE F32 offset(const Block& b, int) { return b.high_half(0); }
};

// d, qs[32]
struct Q8_0 : SignedCodes<Codes{.values = 32, .bytes = 34, .reach = 128}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return add_to_bytes(b.word(2 + v), kZero); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(0); }
};

// d, one sign bit for each value
struct Q1_0 : IntegerCodes<Codes{.values = 128, .bytes = 18, .zero = 1, .reach = 1}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return spread_bits(b.word(2 + v / 32 * 4), v % 32) & 0x02020202; }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(0); }
};

// d, four neighbours to a byte
struct Q2_0 : IntegerCodes<Codes{.values = 64, .bytes = 18, .zero = 1, .reach = 2}> {
  static PW_INLINE U32 codes(const Block& b, int v) {
    const U32 four = b.byte(2, v / 4), twos = four | four << 12;
    return (twos | twos << 6) & 0x03030303;
  }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(0); }
};

// qs[48], qh[4], d. A byte is a base-3 fraction: multiplying by 3^n brings digit n to the top.
struct TQ1_0 : IntegerCodes<Codes{.values = 256, .bytes = 54, .zero = 1, .reach = 1}> {
  static PW_INLINE U32 codes(const Block& b, int v) {
    const int start = v < 160 ? 0 : v < 240 ? 160 : 240, size = v < 160 ? 32 : v < 240 ? 16 : 4;
    U8 fraction = U8(b.word(start / 5 + (v - start) % size)) ^ 0x80;  // 3 * 128 = 128, so the flipped bit stays flipped
    PW_UNROLL for (int digit = 0; digit < (v - start) / size; ++digit) fraction += fraction + fraction;
    return U32(-(I8(fraction) > 85 - 128) - (I8(fraction) > 170 - 128));
  }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(52); }
};

// qs[64], d
struct TQ2_0 : IntegerCodes<Codes{.values = 256, .bytes = 66, .zero = 1, .reach = 2}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<2, 32>(0, v); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(64); }
};

}  // namespace
}  // namespace packweight
