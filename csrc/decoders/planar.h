// The in-memory form of the integer and table codes outside GGUF; see formats/planar.py.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

template <int Bits, int Width = 8, int Done = 0>
PW_INLINE U32 planar_codes(const Block& b, int v) {
  if constexpr (Done == Bits) {
    return U32{};
  } else if constexpr (Bits & Width) {
    return b.plane<Width, 4 * Width>(4 * Done, v, Done) | planar_codes<Bits, Width / 2, Done + Width>(b, v);
  } else {
    return planar_codes<Bits, Width / 2, Done>(b, v);
  }
}

struct HeaderScales {
  static PW_INLINE F32 scale(const Block& b, int v) { return b.header_scale(v); }
};

template <int Bits, int Group, int Half = 1 << (Bits - 1)>
struct Uint
    : IntegerCodes<Codes{
          .values = 32, .bytes = 4 * Bits, .group = Group, .zero = Bits == 8 ? zero_for(Half) : Half, .reach = Half}>,
      HeaderScales {
  static PW_INLINE U32 codes(const Block& b, int v) {
    return add_to_bytes(planar_codes<Bits>(b, v), Uint::kZero - Half);
  }
};

// (code - zero point) * scale. Codes of up to 4 bits fit a 16-bit sum without being centred.
template <int Bits, int Group, class Centred = Uint<Bits, Group>, bool Small = Bits <= 4>
struct ZeroPointUint : IntegerCodes<Codes{.values = 32,
                                          .bytes = 4 * Bits,
                                          .group = Group,
                                          .zero = Small ? 0 : Centred::kZero,
                                          .reach = Small ? (1 << Bits) - 1 : Centred::kShape.reach,
                                          .offset = true}>,
                       HeaderScales {
  static PW_INLINE U32 codes(const Block& b, int v) { return Centred::codes(b, v); }
  static PW_INLINE F32 offset(const Block& b, int v) {
    constexpr float kLowered = Centred::kShape.reach - Centred::kZero;  // where bytes are signed
    return (kLowered ? b.negated_zero_point(v) + kLowered : b.negated_zero_point(v)) * b.header_scale(v);
  }
};

// In the fast mode, tables of floats are rounded to bytes (see plan.cpp). A finer table leaves fewer bits for the
// activations in a 16-bit sum; these reaches balance the two errors.
constexpr int kSmallTableReach = kSums16 ? 64 : 127, kLargeTableReach = kSums16 ? 90 : 127;

template <int Bits>
struct Table : SignedCodes<Codes{.values = 32, .bytes = 4 * Bits, .reach = kSmallTableReach}>, HeaderScales {
  static PW_INLINE U32 codes(const Block& b, int v) { return lookup(b.span.table, planar_codes<Bits>(b, v)); }
};

// Looks up indices below 128. Each 16 entries are stored XORed with the 16 before, and an index that has been
// lowered below zero selects nothing, so the XOR of all lookups leaves the wanted entry.
template <int Entries>
PW_INLINE U32 long_lookup(const uint8_t* table, U32 indices) {
  U32 result{};
  PW_UNROLL for (int first = 0; first < Entries; first += 16) {
    result ^= lookup_or_zero(table + first, add_to_bytes(indices, -first));
  }
  return result;
}

// The table holds all first values, then all second ones.
template <int Bits, int Entries = 1 << 2 * Bits>
struct Pair
    : SignedCodes<Codes{
          .values = 64, .bytes = 8 * Bits, .reach = Bits == 2 ? kSmallTableReach : kLargeTableReach, .paired = true}>,
      HeaderScales,
      NeedsAllRegisters {
  static PW_INLINE U32 codes(const Block& b, int v) {
    const U32 indices = planar_codes<2 * Bits>(b, v / 8 * 4);
    const uint8_t* table = b.span.table + v / 4 % 2 * Entries;
    if constexpr (Entries <= 128) {
      return long_lookup<Entries>(table, indices);
    } else {
      const U32 low = indices & 0x7f7f7f7f;
      return U32(I8(indices) < 0 ? I8(long_lookup<128>(table + 128, low)) : I8(long_lookup<128>(table, low)));
    }
  }
};

// A 256-entry grid in which bits 6 and 7 negate the first and second value. Its table holds one quadrant's sizes.
struct MirroredPair : SignedCodes<Codes{.values = 64, .bytes = 32, .reach = kLargeTableReach, .paired = true}>,
                      HeaderScales,
                      NeedsAllRegisters {
  static PW_INLINE Eight sizes(const Block& b, int v) {
    const U32 indices = b.word(v / 2) & 0x3f3f3f3f;
    return {long_lookup<64>(b.span.table, indices), long_lookup<64>(b.span.table + 64, indices)};
  }
  static PW_INLINE Eight signs(const Block& b, int v) {
    const U8 second = U8(b.word(v / 2)) | 1;
    return {U32(second + second), U32(second)};
  }
  static PW_INLINE Eight eight(const Block& b, int v) {
    const Eight size = sizes(b, v), sign = signs(b, v);
    return {add_to_bytes(with_signs(size.low, sign.low), kZero), add_to_bytes(with_signs(size.high, sign.high), kZero)};
  }
};

}  // namespace
}  // namespace packweight
