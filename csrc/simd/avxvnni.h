// AVX2 with AVX-VNNI, which Intel's cores since Alder Lake have. See portable.h for what each operation means.
#pragma once

#include "simd/ymm.h"

namespace packweight {
namespace {

constexpr bool kSums16 = false, kUnsignedCodes = true;
// A dot product takes five cycles and two start in each, so ten sums keep the multipliers busy.
constexpr int kIntegerTokens = 6, kFloatTokens = 6;
using Sum = U32;

PW_INLINE Sum dot(Sum sum, U32 codes, U32 x) {
  return Sum(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(x)));
}
PW_INLINE I32 total(Sum sum, I16 factors = I16{} + 1) { return I32(sum) * (I32(factors) >> 16); }

}  // namespace
}  // namespace packweight
