// A row of activations on its way to a product: to float32, rotated, and rounded to 8 bits.
#pragma once

#include "loops/gemv.h"

namespace packweight {
namespace {

// result = convert(source), a vector at a time. The last, partial vector goes through a padded copy.
template <class From, class To>
PW_INLINE void convert_all(const void* source, int64_t count, void* result, auto convert) {
  const auto* from = static_cast<const char*>(source);
  auto* to = static_cast<char*>(result);
  for (; count >= kLanes; count -= kLanes, from += sizeof(From), to += sizeof(To))
    store<To>(to, convert(load<From>(from)));
  if (count) {
    From last{};
    std::memcpy(&last, from, count * sizeof last[0]);
    const To converted = convert(last);
    std::memcpy(to, &converted, count * sizeof converted[0]);
  }
}

void to_floats(const void* source, Float type, int64_t count, float* result) {
  if (type == Float::f32) {
    convert_all<F32, F32>(source, count, result, [](F32 values) { return values; });
  } else if (type == Float::f16) {
    convert_all<Halves, F32>(source, count, result, [](Halves halves) { return widen(halves); });
  } else {
    convert_all<Halves, U32>(source, count, result,
                             [](Halves halves) { return __builtin_convertvector(halves, U32) << 16; });
  }
}

void from_floats(const float* source, Float type, int64_t count, void* result) {
  if (type == Float::f32) {
    convert_all<F32, F32>(source, count, result, [](F32 values) { return values; });
  } else if (type == Float::f16) {
    convert_all<F32, Halves>(source, count, result, [](F32 values) { return narrow(values); });
  } else {
    convert_all<F32, Halves>(source, count, result, [](F32 values) { return high_halves(round_to_bfloat(values)); });
  }
}

template <int Distance>
PW_INLINE F32 butterflies_within(F32 values) {
  if constexpr (Distance == kLanes) {
    return values;
  } else {
    const F32 signs = permute<[](int i) { return i & Distance ? kLanes + i : i; }>(splat(1.0f), splat(-1.0f));
    return butterflies_within<2 * Distance>(
        fma(values, signs, permute<[](int i) { return i ^ Distance; }>(values, values)));
  }
}

// Multiplies each run of `size` values by the Hadamard matrix over sqrt(size).
void rotate(float* values, int64_t count, int size) {
  const float norm = 1 / __builtin_sqrtf(float(size));
  for (float* run = values; run < values + count; run += size) {
    for (int i = 0; i < size; i += kLanes) store(run + i, butterflies_within<1>(load<F32>(run + i) * norm));
    for (int distance = kLanes; distance < size; distance *= 2) {
      for (int pair = 0; pair < size / 2; pair += kLanes) {
        float* low = run + pair + (pair & -distance);
        const F32 a = load<F32>(low), b = load<F32>(low + distance);
        store(low, a + b);
        store(low + distance, a - b);
      }
    }
  }
}

// The low bytes of four vectors of words, in order.
PW_INLINE U32 low_bytes(const U32* words) {
  const U8 low = U8(permute<even_place>(U16(words[0]), U16(words[1])));
  const U8 high = U8(permute<even_place>(U16(words[2]), U16(words[3])));
  return U32(permute<even_place>(low, high));
}

// A 16-bit sum takes bytes 0 and 1, or 2 and 3, of each word. This brings the lanes of each sum together.
template <bool Paired>
constexpr int lanes_by_sum(int i) {
  const int which = i / (kLanes / 2), nth = i % (kLanes / 2);
  return Paired ? nth / 4 * 8 + which * 4 + nth % 4 : nth / 2 * 4 + which * 2 + nth % 2;
}

// The scales of kLanes groups, one to a lane.
template <int Group, bool Paired>
PW_INLINE F32 group_scales(const float* values, CodeShape shape) {
  constexpr int kVectors = Group / kLanes;
  // Two products must fit 16 bits. Sizes are compared as integers, which lets a NaN win and reach the output.
  const bool by_pairs = fills_bytes(shape);
  const int limit = kSums16 && !by_pairs ? smaller(127, 32767 / (2 * (shape.zero + shape.reach))) : 127;
  I32 peaks[kLanes];
  for (int group = 0; group < kLanes; ++group) {
    peaks[group] = I32(splat(1e-30f));
    PW_UNROLL for (int i = 0; i < kVectors; ++i) {
      const F32 x = load<F32>(values + group * Group + i * kLanes);
      peaks[group] = larger(peaks[group], I32(magnitude(x)));
      // Against codes of up to 255, two neighbours fit if their sum is no larger than one of them may be.
      if (by_pairs) peaks[group] = larger(peaks[group], I32(magnitude(x + permute<[](int i) { return i ^ 1; }>(x, x))));
    }
  }
  const F32 scales = F32(fold<kLanes>(peaks, Larger{})) * (1.0f / limit);
  if (!kSums16 || by_pairs || Group / 2 * limit * shape.reach <= 32767) return scales;

  // The worst case would overflow a 16-bit sum, but a sum is at most reach * sum(|x|). Keeping that in range costs
  // ordinary activations less than one bit, and halves the multiplications.
  F32 sizes[kLanes];
  for (int group = 0; group < kLanes; ++group) {
    F32 parts[2] = {};
    PW_UNROLL for (int i = 0; i < kVectors; ++i) parts[i % 2] +=
        magnitude(load<F32>(values + group * Group + i * kLanes));
    if constexpr (Paired && kLanes == 4) {
      sizes[group] = fold_pair(parts[0], parts[1], Add{});
    } else {
      sizes[group] = permute<lanes_by_sum<Paired>>(parts[0] + parts[1], F32{});
    }
  }
  const F32 worse = fold_pair(fold<kLanes / 2>(sizes, Add{}), fold<kLanes / 2>(sizes + kLanes / 2, Add{}), Larger{});
  const float room = 32767.0f / shape.reach - Group / 4 - 1;  // rounding may add a half to each of Group / 2 values
  return F32(larger(I32(scales), I32(worse * (1 / room))));
}

template <int Group, bool Paired>
void round_groups(const float* values, int64_t count, CodeShape shape, uint8_t* result) {
  auto* out = reinterpret_cast<RoundedGroup<Group>*>(result);
  for (int64_t left = count / Group; left > 0; left -= kLanes, values += kLanes * Group, out += kLanes) {
    const F32 scales = group_scales<Group, Paired>(values, shape), inverses = 1 / scales;
    U32 codes[Group / 4], word_sums[Group / 4];
    PW_UNROLL for (int i = 0; i < Group / 4; ++i) {
      U32 rounded[4];
      PW_UNROLL for (int j = 0; j < 4; ++j) {
        const int first = (4 * i + j) * kLanes;
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        rounded[j] = U32(fma(load<F32>(values + first), splat(inverses[first / Group]), splat(0x1.8p23f)));
      }
      codes[i] = low_bytes(rounded);
      if constexpr (Paired) codes[i] = U32(permute<evens_then_odds>(U8(codes[i]), U8{}));
      word_sums[i] = U32(dot(Sum{}, splat(0x01010101u), codes[i]));
    }
    const Sum sums = Sum(fold<Group / 4>(word_sums, [](U32 a, U32 b) { return U32(Sum(a) + Sum(b)); }));
    const U32 starts = fills_bytes(shape) ? U32(-total(sums) * shape.zero) : U32(-sums * uint16_t(shape.zero));
    const F32 float_sums = to_float(total(sums)) * scales;
    for (int group = 0; group < smaller<int64_t>(left, kLanes); ++group) {
      std::memcpy(out[group].codes, reinterpret_cast<const char*>(codes) + group * Group, Group);
      out[group].scaling = {scales[group], starts[group], float_sums[group]};
    }
  }
}

void round_activations(const float* values, int64_t count, CodeShape shape, uint8_t* result) {
  const auto loop = shape.paired        ? round_groups<32, true>
                    : shape.group == 32 ? round_groups<32, false>
                                        : round_groups<16, false>;
  loop(values, count, shape, result);
}

}  // namespace
}  // namespace packweight
