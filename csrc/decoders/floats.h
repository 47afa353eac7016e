// Weights that are stored as floats. They are multiplied as floats in both modes.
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

// E4M3's fields, moved into a float16's, give 1/256 of its value, subnormals included.
struct Float8 : FloatValues<1> {
  static PW_INLINE F32 value(const Block& b, int v) {
    const U16 four = U16(b.word(v / 4 * 4));
    const U16 moved = U16(I16(v % 2 ? four : four << 8) >> 1) & 0xbf80;
    const U32 halves = U32(moved | ((moved + 0x80) & 0x4000));  // all ones is NaN, and carries into the exponent
    return widen(v % 4 < 2 ? low_halves(halves) : high_halves(halves)) * (256.0f * b.header_scale(0));
  }
};

}  // namespace
}  // namespace packweight
