// Stands in for the compiler's header, so that simd/avx512.h runs on an AVX2 machine. SIMDe supplies the integer
// instructions; the three that Debian's SIMDe lacks are done as two AVX2 halves.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>

#include <array>

template <class Result, class Half, class Whole, class Function>
inline Result by_halves(Whole whole, Function function) {
  struct Pair {
    Half low, high;
  };
  const Pair halves = __builtin_bit_cast(Pair, whole);
  return __builtin_bit_cast(Result, std::array{function(halves.low), function(halves.high)});
}

#define _mm512_broadcast_i32x4(a) simde_mm512_broadcast_i32x4(a)
#define _mm512_dpbusd_epi32(sum, a, b) simde_mm512_dpbusd_epi32(sum, a, b)
#define _mm512_dpwssd_epi32(sum, a, b) simde_mm512_dpwssd_epi32(sum, a, b)
#define _mm512_fmadd_ps(a, b, c) simde_mm512_fmadd_ps(a, b, c)
#define _mm512_permutexvar_ps(indices, a) simde_mm512_permutexvar_ps(indices, a)
#define _mm512_shuffle_epi8(a, b) simde_mm512_shuffle_epi8(a, b)
#define _mm512_cvtph_ps(a) (by_halves<__m512, __m128i>(a, [](__m128i half) { return _mm256_cvtph_ps(half); }))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, mode) \
  (by_halves<__m256i, __m256>(a, [](__m256 half) { return _mm256_cvtps_ph(half, mode); }))
#undef _mm512_i32gather_epi32
#define _mm512_i32gather_epi32(indices, base, scale) \
  (by_halves<__m512i, __m256i>(indices,              \
                               [=](__m256i half) { return _mm256_i32gather_epi32((const int*)base, half, scale); }))
