// GGUF's 4-bit types whose codes select from a fixed table.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

constexpr int kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr ByteTable kIq4Table = byte_table(kIq4Values, zero_for(127));

// E2M1, doubled to make it whole.
constexpr int kFp4Values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr ByteTable kFp4Table = byte_table(kFp4Values, zero_for(12));

// d, qs[16]
struct IQ4_NL : SignedCodes<Codes{.values = 32, .bytes = 18, .reach = 127}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return lookup(&kIq4Table, b.plane<4, 16>(2, v)); }
  static PW_INLINE F32 scale(const Block& b, int) { return b.half(0); }
};

// d, scales_h (16 bits), scales_l[4], qs[128]
struct IQ4_XS : SignedCodes<Codes{.values = 256, .bytes = 136, .reach = 127}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return lookup(&kIq4Table, b.plane<4, 16>(8, v)); }
  static PW_INLINE F32 scale(const Block& b, int v) {
    const int group = v / 32;
    return b.low_half(0) * to_float(I32((b.word(4) >> 4 * group & 15) | (b.word(0) >> (12 + 2 * group) & 48)) - 32);
  }
};

// e, qs[16]. The scale is 2^(e - 128), which is subnormal below e = 2.
struct MXFP4 : SignedCodes<Codes{.values = 32, .bytes = 17, .reach = 12}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return lookup(&kFp4Table, b.plane<4, 16>(1, v)); }
  static PW_INLINE F32 scale(const Block& b, int) {
    const I32 e = I32(b.lone_byte(0));
    return F32(larger((e - 1) * (1 << 23), (e + 1) << 21));
  }
};

// d[4] as unsigned E4M3, qs[32]
struct NVFP4 : SignedCodes<Codes{.values = 64, .bytes = 36, .group = 16, .reach = 12}> {
  static PW_INLINE U32 codes(const Block& b, int v) { return lookup(&kFp4Table, b.plane<4, 8>(4, v)); }
  static PW_INLINE F32 own_scale(const Block& b, int v) {
    const U32 d = b.byte(0, v / 16), bits = d & 127;
    const F32 halved = I32(bits) < 8 ? to_float(bits) * 0x1p-10f : F32((bits << 20) + (119u << 23));
    return F32(U32(halved) & U32(d != 127));
  }
  static PW_INLINE F32 scale(const Block& b, int v) { return own_scale(b, v) * b.header_scale(v); }
};

struct DividedNVFP4 : NVFP4 {
  static PW_INLINE F32 scale(const Block& b, int v) { return own_scale(b, v) / b.header_scale(v); }
};

}  // namespace
}  // namespace packweight
