// What decoders are written with. A lane is a row, so a decoder reads like scalar code for one block, with the offsets
// of the format's own specification.
//
// An integer decoder has codes(block, v), the four codes from value v on, one to a byte (or eight(block, v)), and
// scale(block, v), with offset(block, v) if the format has one. A float decoder has value(block, v). The loops unroll
// over v, so all that depends on it is constant, and the compiler shares what neighbouring calls have in common.
#pragma once

#include "kernels.h"

namespace packweight {
namespace {

constexpr int kSlices = kTileRows / kLanes;

struct Block {
  const uint8_t* bytes;
  int first_lane;
  int64_t column;
  const Span& span;

  PW_INLINE Block slice(int index) const { return {bytes, first_lane + index * kLanes, column, span}; }

  PW_INLINE Block reloaded() const { return {opaque(bytes), first_lane, column, span}; }

  PW_INLINE U32 word(int offset) const { return load<U32>(bytes + kTileRows * offset + 4 * first_lane); }
  // The word that holds byte `index` of the array at `offset`, shifted so that this byte is lowest.
  PW_INLINE U32 from_byte(int offset, int index) const { return word(offset + index / 4 * 4) >> 8 * (index % 4); }
  PW_INLINE U32 byte(int offset, int index) const { return from_byte(offset, index) & 255; }

  // A block's odd field.
  PW_INLINE F32 half(int offset) const { return widen(load<Halves>(bytes + kTileRows * offset + 2 * first_lane)); }
  PW_INLINE U32 lone_byte(int offset) const {
    return __builtin_convertvector(load<Bytes>(bytes + kTileRows * offset + first_lane), U32);
  }

  // A float16 that shares its word.
  PW_INLINE F32 low_half(int offset) const { return widen(low_halves(word(offset))); }
  PW_INLINE F32 high_half(int offset) const { return widen(high_halves(word(offset))); }

  // Nearly every format deals `Width`-bit fields to `Size` bytes: values 0 to Size - 1 take each byte's lowest field,
  // the next Size values the next field, and so on; then the next Size bytes follow. The result is at bit `to`.
  template <int Width, int Size>
  PW_INLINE U32 plane(int offset, int v, int to = 0) const {
    constexpr int kValues = Size * 8 / Width;
    const U32 fields = word(offset + v / kValues * Size + v % Size);
    const int from = v % kValues / Size * Width;
    return (from > to ? fields >> (from - to) : fields << (to - from)) & (((1u << Width) - 1) * 0x01010101 << to);
  }

  PW_INLINE int64_t step_at(int v) const {
    return kTileRows * (((column + v) >> span.scale_shift) - span.first_step) + first_lane;
  }
  PW_INLINE F32 header_scale(int v) const { return load<F32>(span.scales + step_at(v)); }
  PW_INLINE F32 negated_zero_point(int v) const { return load<F32>(span.zeros + step_at(v)); }
};

template <int Byte>
constexpr int same_byte(int i) {
  return i / 4 * 4 + Byte;
}

// Byte `index` of each word, four times.
PW_INLINE U8 repeat_byte(U32 words, int index) {
  const U8 bytes = U8(words);
  return index == 0   ? permute<same_byte<0>>(bytes, bytes)
         : index == 1 ? permute<same_byte<1>>(bytes, bytes)
         : index == 2 ? permute<same_byte<2>>(bytes, bytes)
                      : permute<same_byte<3>>(bytes, bytes);
}

// Bits `first` to `first + 3` of each word, one to a byte, each at its old place within a byte.
PW_INLINE U8 pick_bits(U32 words, int first) {
  return repeat_byte(words, first / 8) & U8(splat(0x08040201u << first % 8));
}

// The same bits as bytes of all ones or all zeros.
PW_INLINE U32 spread_bits(U32 words, int first) {
  return U32(pick_bits(words, first) == U8(splat(0x08040201u << first % 8)));
}

struct Eight {
  U32 low, high;
};

template <class D>
PW_INLINE Eight eight_codes(const Block& block, int v) {
  if constexpr (requires { D::eight(block, v); }) {
    return D::eight(block, v);
  } else {
    return {D::codes(block, v), D::codes(block, v + 4)};
  }
}

PW_INLINE U32 add_to_bytes(U32 bytes, int amount) { return U32(U8(bytes) + uint8_t(amount)); }

// Codes that reach further than this leave too few bits for activations in a 16-bit sum.
constexpr int kReachOf16BitSums = 96;

// A block of `values` weights in `bytes`. The other fields are those of CodeShape.
struct Codes {
  int values = 0, bytes = 0, group = 32, zero = 0, reach = 0;
  bool offset = false, paired = false;
};

template <Codes C>
struct IntegerCodes {
  static constexpr int kValues = C.values, kBytes = C.bytes, kZero = C.zero;
  static constexpr CodeShape kShape{C.group, C.zero, C.reach, C.offset, C.paired};
};

// The zero code that this instruction set wants signed values to be moved to.
constexpr int zero_for(int reach) { return kUnsignedCodes ? reach : 0; }

template <Codes C>
struct SignedCodes : IntegerCodes<Codes{C.values, C.bytes, C.group, zero_for(C.reach), C.reach, false, C.paired}> {};

// Marks a decoder that the loops should give one slice at a time.
struct NeedsAllRegisters {};

// A decoder that would be too long unrolled has stage(block, v) instead, which brings each 32 values into a regular
// form, and names the decoder of that form as Staged.
template <class D>
struct Reading {
  using Decoder = D;

  static constexpr int kParts = D::kValues / D::kShape.group;

  // Calls visit(block, v, index of the group) for each group of one slice, and prefetch(part) for each of kParts.
  static PW_INLINE void for_each_group(const Block& block, auto prefetch, auto visit) {
    PW_UNROLL for (int group = 0; group < kParts; ++group) {
      prefetch(group);
      visit(block, group * D::kShape.group, group);
    }
  }
};

template <class D>
  requires requires { typename D::Staged; }
struct Reading<D> {
  using Decoder = typename D::Staged;

  static constexpr int kStages = D::kValues / 32, kParts = kStages / 2, kGroup = D::kShape.group;

  static PW_INLINE void for_each_group(const Block& block, auto prefetch, auto visit) {
    typename Decoder::Stage stages[kStages];
    PW_UNROLL for (int i = 0; i < kStages; ++i) {
      if (i % 2 == 0) prefetch(i / 2);
      stages[i] = D::stage(block, 32 * i);
    }
    for (int i = 0; i < rolled(kStages); ++i) {
      const Block stage{reinterpret_cast<const uint8_t*>(stages + i), 0, block.column, block.span};
      PW_UNROLL for (int v = 0; v < 32; v += kGroup) visit(stage, v, 32 / kGroup * i + v / kGroup);
    }
  }
};

struct ByteTable {
  uint8_t entries[16];
};

constexpr ByteTable byte_table(const int (&values)[16], int zero) {
  ByteTable table{};
  for (int i = 0; i < 16; ++i) table.entries[i] = uint8_t(values[i] + zero);
  return table;
}

}  // namespace
}  // namespace packweight
