// Any CPU: 128-bit vector extensions and no intrinsics. This file also defines what the other <isa>.h provide.
#pragma once

constexpr int kLanes = 4;
#include "simd/vectors.h"

namespace packweight {
namespace {

// kSums16: products are summed in 16 bits, two sums to a lane. kUnsignedCodes: `dot` reads its codes as unsigned.
constexpr bool kSums16 = true, kUnsignedCodes = true;
// Tokens whose sums fit in registers beside a tile's codes, or its floats.
constexpr int kIntegerTokens = 2, kFloatTokens = 2;
using Sum = U16;

PW_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

// From float16.
PW_INLINE F32 widen(Halves halves) {
  const U32 bits = __builtin_convertvector(halves, U32), size = bits & 0x7fff;
  const U32 normal = (size << 13) + (size >= 0x7c00 ? splat(224u << 23) : splat(112u << 23));
  return F32((size < 0x400 ? U32(to_float(size) * 0x1p-24f) : normal) | (bits & 0x8000) << 16);
}

// To the nearest float16, ties to even.
PW_INLINE Halves narrow(F32 values) {
  const U32 size = U32(magnitude(values));
  const U32 subnormal = U32(F32(size) + 0.5f) - U32(splat(0.5f));  // at 0.5, a float's last place is 2^-24
  const U32 normal = smaller((size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13, splat(0x7c00u));
  const U32 result = size > 0x7f800000 ? splat(0x7e00u) : size < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(result | (U32(values) >> 16 & 0x8000), Halves);
}

PW_INLINE U32 gather(const void* words, U32 indices) {
  const auto word = [&](int lane) { return load<uint32_t>(static_cast<const uint32_t*>(words) + indices[lane]); };
  return U32{word(0), word(1), word(2), word(3)};
}

// The word at address(lane), for each lane. With indices in memory, this beats the gather of AMD's cores.
PW_INLINE U32 words_at(auto address) { return U32(F32{*address(0), *address(1), *address(2), *address(3)}); }

PW_INLINE F32 one_of_eight(const float* values, U32 indices) { return F32(gather(values, indices & 7)); }

// Negates the bytes where `signs`, which has no zero byte, is negative.
PW_INLINE U32 with_signs(U32 bytes, U32 signs) { return U32(I8(signs) < 0 ? -U8(bytes) : U8(bytes)); }

// For each byte: 0 if its top bit is set, else the entry of a 16-byte table that its low four bits select.
__attribute__((noinline, pure)) U32 lookup_or_zero(const void* table, U32 indices) {
  U8 result;
  for (int i = 0; i < 16; ++i) result[i] = static_cast<const uint8_t*>(table)[U8(indices)[i] & 15];
  return U32(result & U8(I8(indices) >= 0));
}

// The same, for bytes below 16.
PW_INLINE U32 lookup(const void* table, U32 indices) { return lookup_or_zero(table, indices); }

PW_INLINE U16 low_signed(U32 bytes) { return U16(I16(U16(bytes) << 8) >> 8); }
PW_INLINE U16 high_signed(U32 bytes) { return U16(I16(bytes) >> 8); }

// Adds the products of each lane's four codes with its four signed bytes of x. Sums may wrap on the way.
PW_INLINE Sum dot(Sum sum, U32 codes, U32 x) {
  return sum + (U16(codes) & 255) * low_signed(x) + (U16(codes) >> 8) * high_signed(x);
}

// A lane's whole sum, times the factor that both halves of its lane in `factors` hold.
PW_INLINE I32 total(Sum sum, I16 factors = I16{} + 1) {
  return ((I32(U32(sum) << 16) >> 16) + (I32(sum) >> 16)) * (I32(factors) >> 16);
}

// The same in 32 bits, for codes that fill a byte. Each two products must fit 16 bits. Only needed with kSums16.
PW_INLINE I32 wide_dot(I32 sum, U32 codes, U32 x) { return sum + total(dot(Sum{}, codes, x)); }

}  // namespace
}  // namespace packweight
