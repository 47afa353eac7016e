// The scales and zero points in a tile's header; see Layout in formats/layout.py.
#pragma once

#include "kernels.h"

namespace packweight {
namespace {

// Writes decode(word, field, step) for steps [first, last). `field` is the step's word from `start` on, with the step's
// bits lowest, and word(i) is any other word of the header.
template <int Bits>
PW_INLINE void each_step(const uint8_t* header, int64_t start, int64_t first, int64_t last, float* result,
                         auto decode) {
  constexpr int kInWord = 32 / Bits;
  const auto one = [&](int64_t step, int64_t index, int place) PW_INLINE_LAMBDA {
    PW_UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
      const auto word = [&](int64_t i) { return load<U32>(header + 4 * (kTileRows * i + lane)); };
      store<F32>(result + (step - first) * kTileRows + lane, decode(word, word(start + index) >> Bits * place, step));
    }
  };
  for (uint64_t step = first; step < uint64_t(last);) {
    if (step % kInWord == 0 && step + kInWord <= uint64_t(last)) {  // a whole word, with constant shifts
      PW_UNROLL for (int place = 0; place < kInWord; ++place) one(step + place, step / kInWord, place);
      step += kInWord;
    } else {
      one(step, step / kInWord, step % kInWord);
      ++step;
    }
  }
}

// bitsandbytes' map, to within rounding, for a third of a gather's instructions. Code 127 + i, with i = 2^e + j, stands
// for 10^(e - 6) * (0.1 + 0.9 * (j + 0.5) / 2^e), so the exponent and mantissa of the float i + 0.5 are all it takes.
PW_INLINE F32 usual_nested_map(U32 code) {
  static constexpr float kPowers[8] = {0, 1e-6f, 1e-5f, 1e-4f, 1e-3f, 1e-2f, 1e-1f, 1};  // by biased exponent, less 126
  const F32 distance = to_float(code) - 127;
  const U32 middle = U32(smaller(magnitude(distance) + 0.5f, splat(0x1.fffffep6f)));  // code 255 is 1
  const F32 size = fma(F32((middle & 0x7fffff) | 0x3f800000), splat(0.9f), splat(-0.8f));
  return F32(U32(size * one_of_eight(kPowers, (middle >> 23) - 126)) | (U32(distance) & 0x80000000));
}

void header_scales(const Matrix& matrix, Scales kind, const uint8_t* header, int64_t first, int64_t last,
                   float* result) {
  const Layout& layout = *matrix.layout;
  const auto nested = [&](auto map) {
    each_step<8>(header, 1 + layout.factor_count, first, last, result,
                 [map, shift = layout.nested_shift - layout.scale_shift](auto word, U32 field, int64_t step) {
                   return map(field & 255) * F32(word(1 + (step >> larger(shift, 0)))) + F32(word(0));
                 });
  };
  const auto squared = [&](auto round) {
    each_step<4>(header, 0, first, last, result,
                 [round, units = matrix.floats(layout.step_units)](auto, U32 field, int64_t step) {
                   const F32 root = to_float((field & 15) + 1);
                   return round(root * root * units[step]);
                 });
  };
  switch (kind) {
    case Scales::none:
      for (int lane = 0; lane < kTileRows; lane += kLanes) store(result + lane, splat(1.0f));
      return;
    case Scales::reciprocal:
      return each_step<32>(header, 0, first, last, result, [](auto, U32 field, int64_t) { return 1 / F32(field); });
    case Scales::divisor:
    case Scales::f32:
      return each_step<32>(header, 0, first, last, result, [](auto, U32 field, int64_t) { return F32(field); });
    case Scales::f16:
      return each_step<16>(header, 0, first, last, result,
                           [](auto, U32 field, int64_t) { return widen(low_halves(field)); });
    case Scales::bf16:
      return each_step<16>(header, 0, first, last, result, [](auto, U32 field, int64_t) { return F32(field << 16); });
    case Scales::nested:
      return nested([map = matrix.floats(layout.nested_map)](U32 code) { return F32(gather(map, code)); });
    case Scales::nested_usual: return nested([](U32 code) { return usual_nested_map(code); });
    case Scales::squared: return squared([](F32 scale) { return widen(narrow(scale)); });
    case Scales::squared_unrounded: return squared([](F32 scale) { return scale; });
  }
}

void header_zeros(const Layout& layout, const uint8_t* header, int64_t first, int64_t last, float* result) {
  each_step<8>(header, layout.zero_points, first, last, result,
               [](auto, U32 field, int64_t) { return to_float(-I32(field & 255)); });
}

}  // namespace
}  // namespace packweight
