// What AVX2 and AVX-VNNI share: all but the products of bytes. See portable.h for what each operation means.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 8;
#include "simd/inserts.h"

namespace packweight {
namespace {

PW_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
PW_INLINE F32 widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
PW_INLINE Halves narrow(F32 values) { return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

PW_INLINE U32 gather(const void* words, U32 indices) {
  return U32(_mm256_i32gather_epi32(static_cast<const int*>(words), __m256i(indices), 4));
}

PW_INLINE U32 words_at(auto address) { return U32(eight_words(address, 0)); }

PW_INLINE F32 one_of_eight(const float* values, U32 indices) {
  return _mm256_permutevar8x32_ps(load<F32>(values), __m256i(indices));
}

PW_INLINE U32 with_signs(U32 bytes, U32 signs) { return U32(_mm256_sign_epi8(__m256i(bytes), __m256i(signs))); }

PW_INLINE U32 lookup(const void* table, U32 indices) {
  return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

PW_INLINE U32 lookup_or_zero(const void* table, U32 indices) { return lookup(table, indices); }

}  // namespace
}  // namespace packweight
