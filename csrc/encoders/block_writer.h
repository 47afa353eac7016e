// Appends the fields of a block, in order and little-endian, to zeroed memory.
#pragma once

#include "encoders/lanes.h"
#include "encoders/panel.h"

namespace packweight::ENCODER_ISA {

class BlockWriter {
 public:
  explicit BlockWriter(uint8_t* out) : out_(out) {}

  BlockWriter& integer(uint32_t value, int bytes) {
    for (int i = 0; i < bytes; ++i) *out_++ = uint8_t(value >> 8 * i);
    return *this;
  }

  // `value` is already rounded to float16.
  BlockWriter& half(float value) {
    const float magnitude = abs(value);
    if (!(magnitude <= 65504)) throw_scale_overflow();
    const uint32_t bits = magnitude < 0x1p-14f ? uint32_t(magnitude * 0x1p24f)
                                               : (__builtin_bit_cast(uint32_t, magnitude) >> 13) - ((127 - 15) << 10);
    return integer(bits | (value < 0) << 15, 2);
  }

  // `Bits` bits of each code, from bit `shift` up. A run of `Run` codes fills the lowest field of `Run` bytes, the
  // next run their next field, and so on. With runs of 1, that is a plain bit stream.
  template <int Bits, int Run, class Code>
  BlockWriter& fields(const Code* codes, int count, int shift = 0) {
    uint8_t* __restrict out = out_;
    for (const Code* end = codes + count; codes < end; out += Run) {
      for (int bit = 0; bit < 8; bit += Bits, codes += Run) {
        for (int i = 0; i < Run; ++i) out[i] |= (codes[i] >> shift & ((1 << Bits) - 1)) << bit;
      }
    }
    out_ += count * Bits / 8;
    return *this;
  }

  // Byte i holds the base-3 digits codes[i], codes[i + run], ... as a fraction of 256, rounded up.
  BlockWriter& trits(const uint8_t* codes, int run, int digits) {
    for (int i = 0; i < run; ++i) {
      int number = 0;
      for (int digit = 0; digit < 5; ++digit) number = 3 * number + (digit < digits ? codes[i + digit * run] : 0);
      integer((number * 256 + 242) / 243, 1);
    }
    return *this;
  }

 private:
  uint8_t* out_;
};

}  // namespace packweight::ENCODER_ISA
