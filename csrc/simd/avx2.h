// AVX2 with FMA and F16C. See portable.h for what each operation means.
#pragma once

#include "simd/ymm.h"

namespace packweight {
namespace {

constexpr bool kSums16 = true, kUnsignedCodes = true;
constexpr int kIntegerTokens = 4, kFloatTokens = 6;
using Sum = U16;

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

PW_INLINE I32 wide_dot(I32 sum, U32 codes, U32 x) {
  return in_order(sum + total(Sum(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)))));
}

}  // namespace
}  // namespace packweight
