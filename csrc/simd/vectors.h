// The vector types, and all that GCC's and Clang's vector extensions express well on every instruction set.
// Each <isa>.h sets kLanes, includes this, and adds the few operations that need intrinsics.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define PW_INLINE inline __attribute__((always_inline))
#define PW_INLINE_LAMBDA __attribute__((always_inline))
#define PW_UNROLL _Pragma("GCC unroll 64")

// Everything that is compiled for one instruction set has internal linkage, so that the linker cannot hand an
// AVX-512 copy of a function to the portable path.
namespace packweight {
namespace {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using U64 = uint64_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using I8 = int8_t __attribute__((vector_size(4 * kLanes)));
using U8 = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class V>
PW_INLINE V load(const void* address) {
  V value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class V>
PW_INLINE void store(void* address, V value) {
  std::memcpy(address, &value, sizeof value);
}

// A loop that runs to this bound stays a loop. Unrolled, a large decoder would not fit the cache of decoded
// instructions.
PW_INLINE int rolled(int bound) {
  if (bound > 1) asm("" : "+r"(bound));
  return bound;
}

// The same address, but the compiler cannot tell. It then reads a value again where it would have kept and spilled it.
template <class T>
PW_INLINE T* opaque(T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Keeps the compiler from loading the parts of a value one by one.
PW_INLINE uint64_t in_register(uint64_t value) {
  asm("" : "+r"(value));
  return value;
}

PW_INLINE F32 splat(float value) { return value - F32{}; }
PW_INLINE U32 splat(uint32_t value) { return value + U32{}; }
PW_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
PW_INLINE F32 to_float(U32 small) { return to_float(I32(small)); }
PW_INLINE F32 magnitude(F32 value) { return F32(U32(value) & 0x7fffffff); }

template <class V>
PW_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
PW_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <auto Source, class V, int... I>
PW_INLINE auto permute(V a, V b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, Source(I)...);
}

// Element i of the result is element Source(i) of a and b joined.
template <auto Source, int Count = 0, class V>
PW_INLINE auto permute(V a, V b) {
  return permute<Source>(a, b, std::make_integer_sequence<int, Count ? Count : sizeof a / sizeof a[0]>{});
}

constexpr int even_place(int i) { return 2 * i; }
constexpr int odd_place(int i) { return 2 * i + 1; }

template <class V, class Combine>
PW_INLINE V fold_pair(V a, V b, Combine combine) {
  return combine(permute<even_place>(a, b), permute<odd_place>(a, b));
}

// Combines each Count neighbouring elements of Count vectors, giving one vector.
template <int Count, class V, class Combine>
PW_INLINE V fold(const V* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    return fold_pair(fold<Count / 2>(vectors, combine), fold<Count / 2>(vectors + Count / 2, combine), combine);
  }
}

struct Add {
  template <class V>
  PW_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Larger {
  template <class V>
  PW_INLINE V operator()(V a, V b) const {
    return larger(a, b);
  }
};

template <class Combine>
PW_INLINE float reduce(F32 values, Combine combine) {
  PW_UNROLL for (int width = kLanes; width > 1; width /= 2) values = fold_pair(values, values, combine);
  return values[0];
}

constexpr int evens_then_odds(int i) { return i / 8 * 8 + i % 4 * 2 + i / 4 % 2; }
constexpr int even_quads_first(int i) { return i % (kLanes / 4) * 2 + i / (kLanes / 4); }
constexpr int first_half(int i) { return i; }
constexpr int second_half(int i) { return kLanes + i; }

// The words' low halves, then their high halves. In these two steps, it is two instructions.
PW_INLINE U16 sorted_halves(U32 words) {
  const U64 quads = U64(permute<evens_then_odds>(U16(words), U16(words)));
  return U16(permute<even_quads_first>(quads, quads));
}

PW_INLINE Halves low_halves(U32 words) { return permute<first_half, kLanes>(sorted_halves(words), U16{}); }
PW_INLINE Halves high_halves(U32 words) { return permute<second_half, kLanes>(sorted_halves(words), U16{}); }

// The bfloat16 nearest to each value, in the high half of its word.
PW_INLINE U32 round_to_bfloat(F32 values) {
  const U32 bits = U32(values);
  return (values != values ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

}  // namespace
}  // namespace packweight
