// What AVX2 and AVX-512 share of `words_at`; see portable.h.
#pragma once

#include <immintrin.h>

#include "simd/vectors.h"

namespace packweight {
namespace {

// GCC does not fold the loads into the inserts, which doubles the instructions.
PW_INLINE __m128 four_words(auto address, int first) {
  __m128 words = _mm_load_ss(address(first));
  asm("vinsertps $0x10, %1, %0, %0" : "+x"(words) : "m"(*address(first + 1)));
  asm("vinsertps $0x20, %1, %0, %0" : "+x"(words) : "m"(*address(first + 2)));
  asm("vinsertps $0x30, %1, %0, %0" : "+x"(words) : "m"(*address(first + 3)));
  return words;
}

PW_INLINE __m256 eight_words(auto address, int first) {
  const __m128 low = four_words(address, first);
  return _mm256_set_m128(four_words(address, first + 4), low);
}

}  // namespace
}  // namespace packweight
