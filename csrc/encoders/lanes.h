// Eight floats at a time. Only correctly rounded operations are used, so every CPU writes the same bytes.
#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace packweight::ENCODER_ISA {

inline constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats splat(float value) { return Floats{} + value; }

inline Floats load(const float* source) {
  Floats lanes;
  __builtin_memcpy(&lanes, source, sizeof lanes);
  return lanes;
}

inline void store(float* target, Floats lanes) { __builtin_memcpy(target, &lanes, sizeof lanes); }

// Adds the products of each lane's two signed halves.
inline Ints dot_halves(Ints a, Ints b) {
#ifdef __AVX2__
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Both give `b` where `a` is NaN, so clamping always yields a valid code.
#ifdef __AVX2__
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#else
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif

inline Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline Floats reciprocal_or_zero(Floats x) { return x != 0 ? 1 / x : Floats{}; }
inline Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

// The nearest integer within the bounds. Adding 1.5 * 2^23 pushes the fraction out of the mantissa.
inline Floats round_within(Floats x, float low, float high) {
  return (min(max(x, splat(low)), splat(high)) + 0x1.8p23f) - 0x1.8p23f;
}

inline float sum(Floats x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class Lanes>
Lanes swapped(Lanes x) {
  constexpr int d = Distance;
  return __builtin_shufflevector(x, x, d, 1 ^ d, 2 ^ d, 3 ^ d, 4 ^ d, 5 ^ d, 6 ^ d, 7 ^ d);
}

// Each lane gets what `join` makes of all in its run of Width lanes.
template <int Width = kLanes, class Lanes>
Lanes across(Lanes x, auto join) {
  if constexpr (Width > 1) x = across<Width / 2>(x, join), x = join(x, swapped<Width / 2>(x));
  return x;
}

inline constexpr Ints kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7};
inline constexpr auto kLesser = [](auto a, auto b) { return a < b ? a : b; };
inline constexpr auto kGreater = [](auto a, auto b) { return a > b ? a : b; };
inline constexpr auto kPlus = [](auto a, auto b) { return a + b; };

// In every lane, the number of the first one that holds the least value.
inline Ints first_least(auto x) { return across(x == across(x, kLesser) ? kLaneNumbers : kLanes - 1, kLesser); }

// The lane of the largest magnitude, with its sign.
inline float peak(Floats x) {
  float best = x[0];
  for (int lane = 1; lane < kLanes; ++lane) best = abs(x[lane]) > abs(best) ? x[lane] : best;
  return best;
}

// The nearest float16, as a float. Magnitudes beyond its range stay beyond it.
inline Floats round_to_half(Floats x) {
  const Floats magnitude = abs(x);
  const Floats pivot = max(Floats(Ints(magnitude) & 0x7f800000), splat(0x1p-14f)) * 0x1p13f;
  return Floats(Ints((magnitude + pivot) - pivot) | (Ints(x) & INT32_MIN));
}
inline float round_to_half(float x) { return round_to_half(splat(x))[0]; }

}  // namespace packweight::ENCODER_ISA
