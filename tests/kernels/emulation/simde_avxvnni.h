// AVX-VNNI's one instruction that the kernels use, as SIMDe computes it with AVX2.
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
