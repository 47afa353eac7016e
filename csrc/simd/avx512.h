// AVX-512 (F, BW, DQ, VL) with VNNI. See portable.h for what each operation means.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16;
#include "simd/inserts.h"

namespace packweight {
namespace {

constexpr bool kSums16 = false, kUnsignedCodes = true;
constexpr int kIntegerTokens = 8, kFloatTokens = 12;
using Sum = U32;

PW_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
PW_INLINE F32 widen(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
PW_INLINE Halves narrow(F32 values) { return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
PW_INLINE U32 gather(const void* words, U32 indices) { return U32(_mm512_i32gather_epi32(__m512i(indices), words, 4)); }

PW_INLINE U32 words_at(auto address) {
  return U32(permute<first_half, kLanes>(eight_words(address, 0), eight_words(address, 8)));
}

PW_INLINE F32 one_of_eight(const float* values, U32 indices) {
  const auto eight = load<float __attribute__((vector_size(32)))>(values);
  const F32 twice = permute<first_half, kLanes>(eight, eight);
  return _mm512_permutexvar_ps(__m512i(indices), twice);
}
PW_INLINE U32 with_signs(U32 bytes, U32 signs) { return U32(I8(signs) < 0 ? -U8(bytes) : U8(bytes)); }

PW_INLINE U32 lookup(const void* table, U32 indices) {
  return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

PW_INLINE U32 lookup_or_zero(const void* table, U32 indices) { return lookup(table, indices); }
PW_INLINE Sum dot(Sum sum, U32 codes, U32 x) {
  return Sum(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
}
PW_INLINE I32 total(Sum sum, I16 factors = I16{} + 1) { return I32(sum) * (I32(factors) >> 16); }

// Adds the products of each lane's two signed halves: twice the multiplications of an `fma`, in the same time.
#define PW_HAS_SHORT_DOT
PW_INLINE I32 short_dot(I32 sum, U32 a, U32 b) {
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace packweight
