// AVX2 with FMA and F16C. See portable.h for what each operation means.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 8;
#include "simd/vectors.h"

namespace packweight {
namespace {

constexpr bool kSums16 = true, kUnsignedCodes = true;
constexpr int kIntegerTokens = 4, kFloatTokens = 6;
using Sum = U16;

PW_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
PW_INLINE F32 widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
PW_INLINE Halves narrow(F32 values) { return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

PW_INLINE U32 gather(const void* words, U32 indices) {
  return U32(_mm256_i32gather_epi32(static_cast<const int*>(words), __m256i(indices), 4));
}

PW_INLINE F32 one_of_eight(const float* values, U32 indices) {
  return _mm256_permutevar8x32_ps(load<F32>(values), __m256i(indices));
}

PW_INLINE U32 with_signs(U32 bytes, U32 signs) { return U32(_mm256_sign_epi8(__m256i(bytes), __m256i(signs))); }

PW_INLINE U32 lookup(const void* table, U32 indices) {
  return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

PW_INLINE U32 lookup_or_zero(const void* table, U32 indices) { return lookup(table, indices); }

// Keeps the compiler from regrouping a chain of additions, which makes it run out of registers.
template <class V>
PW_INLINE V in_order(V sum) {
  asm("" : "+x"(sum));
  return sum;
}

PW_INLINE Sum dot(Sum sum, U32 codes, U32 x) {
  return in_order(sum + Sum(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
}
PW_INLINE I32 total(Sum sum, I16 factors = I16{} + 1) { return I32(_mm256_madd_epi16(__m256i(sum), __m256i(factors))); }

// The multiplier wants one unsigned operand, so the codes' signs move to x.
PW_INLINE I32 signed_dot(I32 sum, U32 codes, U32 x) {
  const __m256i signed_x = _mm256_sign_epi8(__m256i(x), __m256i(codes));
  return in_order(sum + total(Sum(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(codes)), signed_x))));
}

}  // namespace
}  // namespace packweight
