// GGUF's K-quants: 256 values whose groups have small integer scales under one float16.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

// scales[16], qs[64], d, dmin
struct Q2_K : IntegerCodes<256, 84, 16, 0, 3, true> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<2, 32>(16, v); }
  static PW_INLINE F32 scale(const Block& b, int v) { return b.low_half(80) * to_float(b.from_byte(0, v / 16) & 15); }
  static PW_INLINE F32 offset(const Block& b, int v) {
    return -b.high_half(80) * to_float(b.from_byte(0, v / 16) >> 4 & 15);
  }
};

// hmask[32], qs[64], scales[12], d
struct Q3_K : IntegerCodes<256, 110, 16, 4, 4> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<2, 32>(32, v) | b.plane<1, 32>(0, v, 2); }
  static PW_INLINE F32 scale(const Block& b, int v) {
    const int group = v / 16, first = group / 4 * 4;
    const U32 four = b.plane<4, 8>(96, first) | b.plane<2, 4>(104, first, 4);
    return b.half(108) * to_float(I32(four >> 8 * (group % 4) & 255) - 32);
  }
};

// d, dmin, scales[12]. The first four 6-bit scales, and then minima, have a byte each. The last four have their low
// bits in bytes 8 to 11 and their high bits above the first four.
struct SixBitScales {
  static PW_INLINE F32 six_bits(const Block& b, int group, int is_minimum) {
    const U32 own = b.word(4 + 4 * is_minimum);
    const U32 four = group < 4 ? own & 0x3f3f3f3f : b.plane<4, 4>(12, 4 * is_minimum) | (own >> 2 & 0x30303030);
    return to_float(four >> 8 * (group % 4) & 255);
  }
  static PW_INLINE F32 scale(const Block& b, int v) { return b.low_half(0) * six_bits(b, v / 32, 0); }
  static PW_INLINE F32 offset(const Block& b, int v) { return -b.high_half(0) * six_bits(b, v / 32, 1); }
};

// d, dmin, scales[12], qs[128]
struct Q4_K : IntegerCodes<256, 144, 32, 0, 15, true>, SixBitScales {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 32>(16, v); }
};

// d, dmin, scales[12], qh[32], qs[128]
struct Q5_K : IntegerCodes<256, 176, 32, 16, 16, true>, SixBitScales {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 32>(48, v) | b.plane<1, 32>(16, v, 4); }
};

// ql[128], qh[64], scales[16], d
struct Q6_K : IntegerCodes<256, 210, 16, 32, 32> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 64>(0, v) | b.plane<2, 32>(128, v, 4); }
  static PW_INLINE F32 scale(const Block& b, int v) {
    return b.half(208) * to_float(I32(b.word(192 + v / 64 * 4) << (24 - v / 16 % 4 * 8)) >> 24);
  }
};

}  // namespace
}  // namespace packweight
