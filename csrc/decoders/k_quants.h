// GGUF's K-quants: 256 values whose groups have small integer scales under one float16.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

// D has d(block) and scales(block, g): the scales of four groups from g on, as signed bytes. With offsets, it also has
// dmin and minima. The one-token loop uses these directly, which saves it a tenth of its instructions.
template <class D, Codes C>
struct KQuant : IntegerCodes<C> {
  static PW_INLINE F32 own_byte(U32 four, int v) { return to_float(I32(four << (24 - v / C.group % 4 * 8)) >> 24); }
  static PW_INLINE F32 scale(const Block& b, int v) { return D::d(b) * own_byte(D::scales(b, v / C.group / 4 * 4), v); }
  static PW_INLINE F32 offset(const Block& b, int v) {
    return -D::dmin(b) * own_byte(D::minima(b, v / C.group / 4 * 4), v);
  }
};

// scales[16], qs[64], d, dmin
struct Q2_K : KQuant<Q2_K, Codes{.values = 256, .bytes = 84, .group = 16, .reach = 3, .offset = true}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<2, 32>(16, v); }
  static PW_INLINE U32 scales(const Block& b, int g) { return b.plane<4, 16>(0, g); }
  static PW_INLINE U32 minima(const Block& b, int g) { return b.plane<4, 16>(0, g + 16); }
  static PW_INLINE F32 d(const Block& b) { return b.low_half(80); }
  static PW_INLINE F32 dmin(const Block& b) { return b.high_half(80); }
};

// hmask[32], qs[64], scales[12], d
struct Q3_K : KQuant<Q3_K, Codes{.values = 256, .bytes = 110, .group = 16, .zero = 4, .reach = 4}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<2, 32>(32, v) | b.plane<1, 32>(0, v, 2); }
  static PW_INLINE U32 scales(const Block& b, int g) {
    return add_to_bytes(b.plane<4, 8>(96, g) | b.plane<2, 4>(104, g, 4), -32);
  }
  static PW_INLINE F32 d(const Block& b) { return b.half(108); }
};

// d, dmin, scales[12]. The first four 6-bit scales, and then minima, have a byte each. The last four have their low
// bits in bytes 8 to 11 and their high bits above the first four.
struct SixBitScales {
  static PW_INLINE U32 six_bits(const Block& b, int g, int is_minimum) {
    const U32 own = b.word(4 + 4 * is_minimum);
    return g == 0 ? own & 0x3f3f3f3f : b.plane<4, 4>(12, 4 * is_minimum) | (own >> 2 & 0x30303030);
  }
  static PW_INLINE U32 scales(const Block& b, int g) { return six_bits(b, g, 0); }
  static PW_INLINE U32 minima(const Block& b, int g) { return six_bits(b, g, 1); }
  static PW_INLINE F32 d(const Block& b) { return b.low_half(0); }
  static PW_INLINE F32 dmin(const Block& b) { return b.high_half(0); }
};

// d, dmin, scales[12], qs[128]
struct Q4_K : KQuant<Q4_K, Codes{.values = 256, .bytes = 144, .reach = 15, .offset = true}>, SixBitScales {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 32>(16, v); }
};

// d, dmin, scales[12], qh[32], qs[128]
struct Q5_K : KQuant<Q5_K, Codes{.values = 256, .bytes = 176, .zero = 16, .reach = 16, .offset = true}>, SixBitScales {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 32>(48, v) | b.plane<1, 32>(16, v, 4); }
};

// ql[128], qh[64], scales[16], d
struct Q6_K : KQuant<Q6_K, Codes{.values = 256, .bytes = 210, .group = 16, .zero = 32, .reach = 32}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return b.plane<4, 64>(0, v) | b.plane<2, 32>(128, v, 4); }
  static PW_INLINE U32 scales(const Block& b, int g) { return b.word(192 + g); }
  static PW_INLINE F32 d(const Block& b) { return b.half(208); }
};

}  // namespace
}  // namespace packweight
