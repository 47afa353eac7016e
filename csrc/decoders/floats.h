// Weights that are stored as floats. They are multiplied as floats in both modes, but for RoundedFloat8.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

template <int Size>
struct FloatValues {
  static constexpr int kValues = 32, kBytes = 32 * Size;
  static constexpr CodeShape kShape{};
};

struct Float32 : FloatValues<4> {
  static PW_INLINE F32 value(const Block& b, int v) { return F32(b.word(4 * v)); }
};

struct Float16 : FloatValues<2> {
  static PW_INLINE F32 value(const Block& b, int v) { return v % 2 ? b.high_half(2 * v - 2) : b.low_half(2 * v); }
};

struct BFloat16 : FloatValues<2> {
  static PW_INLINE F32 value(const Block& b, int v) {
    return F32(v % 2 ? b.word(2 * v - 2) & 0xffff0000 : b.word(2 * v) << 16);
  }
};

// The even or the odd bytes, each at the top of its 16 bits and then shifted down with its sign. Lower bits may be set.
template <int Shift>
PW_INLINE U16 moved_bytes(U32 four, bool odd) {
  if (odd) return U16(I16(four) >> Shift);
  if (kSums16 && kLanes > 4) return U16(dot(Sum{}, splat(0x01000100u >> Shift), four));  // both shifts in one
  return U16(I16(U16(four) << 8) >> Shift);
}

// E4M3's fields, moved into a float16's, give 1/256 of its value, subnormals included.
struct Float8 : FloatValues<1> {
  // Values v and v + 2 of each row. NaN comes out as 480 / 256.
  static PW_INLINE U16 halves(const Block& b, int v) { return moved_bytes<1>(b.word(v / 4 * 4), v % 2) & 0xbf80; }
  static PW_INLINE F32 one_of(U16 both, int v) {
    return widen(v % 4 < 2 ? low_halves(U32(both)) : high_halves(U32(both)));
  }
  static PW_INLINE F32 scale(const Block& b) { return 256.0f * b.header_scale(0); }

  static PW_INLINE F32 value(const Block& b, int v) {
    const U16 moved = halves(b, v);
    return one_of(moved | ((moved + 0x80) & 0x4000), v) * scale(b);  // all ones carries into the exponent
  }
};

// For one token in the fast mode. The fields go straight into a float32's, which gives 2^-120 of the value, so the
// inputs are lifted (see plan.cpp). Values 2 and 3 of a word keep a neighbour in their low bits, which adds at most
// 1/256 to them. NaN comes out as 480, so readers refuse it.
struct TinyFloat8 : FloatValues<1> {
  static PW_INLINE F32 unscaled(const Block& b, int v) {
    const U32 both = U32(moved_bytes<4>(b.word(v / 4 * 4), v % 2) & 0x87f0);
    return F32(v % 4 < 2 ? both << 16 : both);
  }
};

// For many tokens in the fast mode: whole multiples of a step that keeps the block's four highest exponents exact.
struct RoundedFloat8 : SignedCodes<Codes{.values = 32, .bytes = 32, .reach = 120}> {
  static PW_INLINE U32 largest(const Block& b) {
    U8 most = U8(b.word(0)) | 0x80;
    PW_UNROLL for (int v = 4; v < 32; v += 4) most = larger(most, U8(b.word(v)) | 0x80);
    most = larger(most, U8(U32(most) >> 16));
    return U32(larger(most, U8(U32(most) >> 8))) & 127;
  }
  static PW_INLINE U32 codes(const Block& b, int v) {
    // Added to this, a value leaves its number of steps, from the zero code on, in the low byte.
    const F32 base = F32(((largest(b) >> 3) << 23) + (129u << 23 | 0x400000 | kZero));
    U32 four{};
    PW_UNROLL for (int i = 0; i < 4; ++i) {
      four |= (U32(Float8::one_of(Float8::halves(b, v + i), i) + base) & 255) << 8 * i;
    }
    return four;
  }
  static PW_INLINE F32 scale(const Block& b, int) {
    const U32 most = largest(b);
    return F32((((most >> 3) + 106) << 23) | U32(most == 127)) * Float8::scale(b);
  }
};

}  // namespace
}  // namespace packweight
