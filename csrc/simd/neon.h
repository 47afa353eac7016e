// ARMv8.2 NEON with the dot product. See portable.h for what each operation means.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4;
#include "simd/vectors.h"

namespace packweight {
namespace {

constexpr bool kSums16 = false, kUnsignedCodes = false;
constexpr int kIntegerTokens = 4, kFloatTokens = 6;
using Sum = U32;

PW_INLINE F32 fma(F32 a, F32 b, F32 c) { return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
PW_INLINE F32 widen(Halves halves) { return F32(vcvt_f32_f16(float16x4_t(halves))); }
PW_INLINE Halves narrow(F32 values) { return Halves(vcvt_f16_f32(float32x4_t(values))); }

PW_INLINE U32 gather(const void* words, U32 indices) {
  const auto word = [&](int lane) { return load<uint32_t>(static_cast<const uint32_t*>(words) + indices[lane]); };
  return U32{word(0), word(1), word(2), word(3)};
}

PW_INLINE U32 words_at(auto address) { return U32(F32{*address(0), *address(1), *address(2), *address(3)}); }

PW_INLINE F32 one_of_eight(const float* values, U32 indices) { return F32(gather(values, indices & 7)); }
PW_INLINE U32 with_signs(U32 bytes, U32 signs) { return U32(I8(signs) < 0 ? -U8(bytes) : U8(bytes)); }

PW_INLINE U32 lookup(const void* table, U32 indices) {
  return U32(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(indices)));
}
PW_INLINE U32 lookup_or_zero(const void* table, U32 indices) { return lookup(table, indices & 0x8f8f8f8f); }
PW_INLINE Sum dot(Sum sum, U32 codes, U32 x) { return Sum(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(x))); }
PW_INLINE I32 total(Sum sum, I16 factors = I16{} + 1) { return I32(sum) * (I32(factors) >> 16); }

}  // namespace
}  // namespace packweight
