// One token times tiles, straight from the packed bytes. It should run as fast as memory delivers them.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

// On Zen 3, four streams draw 10 to 20% more than one. On Zen 4, with AVX-512, two draw that much more than four.
constexpr Streams kStreams = kLanes == 16 ? Streams{2, 1536} : Streams{4, 256};

template <int Group>
struct RoundedGroup {
  uint32_t codes[Group / 4];
  GroupScale scaling;
};

// The exact sum of a group's (code - zero) * activation.
template <bool FullBytes>
struct GroupSum {
  Sum sum;

  PW_INLINE void start(const GroupScale& scaling, bool has_zero) { sum = Sum(splat(has_zero ? scaling.start : 0)); }
  PW_INLINE void add(U32 codes, U32 x) { sum = dot(sum, codes, x); }
  PW_INLINE F32 value() const { return to_float(total(sum)); }
};

template <>
struct GroupSum<true> {
  I32 sum;

  PW_INLINE void start(const GroupScale& scaling, bool has_zero) { sum = I32(splat(has_zero ? scaling.start : 0)); }
  PW_INLINE void add(auto codes, U32 x) { sum = wide_dot(sum, codes, x); }
  PW_INLINE F32 value() const { return to_float(sum); }
};

constexpr bool fills_bytes(CodeShape shape) { return kSums16 && shape.reach > kReachOf16BitSums; }

// The sums are taken around the zero code, which a format with offsets does not have.
template <class D>
PW_INLINE F32 centred_offset(const Block& block, int v, F32 scale) {
  return D::kZero ? fma(scale, splat(float(D::kZero)), D::offset(block, v)) : D::offset(block, v);
}

// Asks for one of `Parts` parts of the next block. A decoder reads its block in any order, so all of it must arrive.
template <class D, int Parts>
PW_INLINE void prefetch_part(const uint8_t* block, int part) {
  constexpr int kSize = kTileRows * D::kBytes;
  const uint8_t* start = block + kSize + kStreams.distance + part * (kSize / Parts);
  constexpr int kLines = ceil_div(kSize / Parts, 64);
  PW_UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(start + 64 * line, 0, 1);
}

// Calls add(block, done, totals, prefetch) for the blocks of each stream in turn. Whichever stream's turn it is,
// prefetch(part) keeps all of them flowing.
template <class D, int Parts>
PW_INLINE void for_each_block(const Span* spans, float* sums, auto add) {
  F32 totals[kStreams.count][kSlices];
  std::memcpy(totals, sums, sizeof totals);
  int64_t offset = 0;
  for (int64_t done = 0; done < spans->columns; done += D::kValues, offset += kTileRows * D::kBytes) {
    for (int stream = 0; stream < rolled(kStreams.count); ++stream) {
      const auto prefetch = [&](int part) PW_INLINE_LAMBDA {
        PW_UNROLL for (int each = 0; each < kStreams.count; ++each) {
          prefetch_part<D, kStreams.count * Parts>(spans[each].blocks + offset, stream * Parts + part);
        }
      };
      const Span& span = spans[stream];
      add(Block{span.blocks + offset, 0, span.column + done, span}, done, totals[stream], prefetch);
    }
  }
  std::memcpy(sums, totals, sizeof totals);
}

// Two slices of a tile go together and share each broadcast of activations, unless one alone fills the registers.
template <class D>
constexpr int kJointSlices = kSlices == 1 || __is_base_of(NeedsAllRegisters, D) ? 1 : 2;

// Adds up the groups of one block, for one slice.
template <class D>
struct BlockTotal {
  F32 sum;

  PW_INLINE void start(F32 before) { sum = before; }
  PW_INLINE F32 after(const Block&, F32) const { return sum; }

  PW_INLINE void add(const Block& block, int v, auto group, const GroupScale& scaling) {
    const F32 scale = D::scale(block, v);
    sum = fma(group.value(), scale * scaling.scale, sum);
    if constexpr (D::kShape.offset) sum = fma(centred_offset<D>(block, v, scale), splat(scaling.sum), sum);
  }
};

// Widening a 16-bit sum takes a multiplication anyway, so a K-quant's integer scale comes free, and d comes once.
template <class D>
  requires(kSums16 && requires(Block b) { D::scales(b, 0); } && !(D::kShape.offset && D::kZero != 0))
struct BlockTotal<D> {
  F32 scaled, minima;

  PW_INLINE void start(F32) { scaled = minima = F32{}; }

  PW_INLINE F32 after(const Block& block, F32 before) const {
    const F32 sum = fma(scaled, D::d(block), before);
    if constexpr (D::kShape.offset) return fma(minima, D::dmin(block) * (-1 / float(0x01010101)), sum);
    return sum;
  }

  PW_INLINE void add(const Block& block, int v, auto group, const GroupScale& scaling) {
    const int g = v / D::kShape.group;
    const I16 scales = I16(repeat_byte(D::scales(block, g / 4 * 4), g % 4)) >> 8;
    scaled = fma(to_float(total(group.sum, scales)), splat(scaling.scale), scaled);
    if constexpr (D::kShape.offset) {
      minima = fma(to_float(I32(repeat_byte(D::minima(block, g / 4 * 4), g % 4))), splat(scaling.sum), minima);
    }
  }
};

template <class D, int Group>
PW_INLINE void add_group(const Block& block, int v, const RoundedGroup<Group>& x, BlockTotal<D>* totals) {
  // Where a decoder has sizes and signs apart, the signs go to the activations, and no zero code is needed.
  constexpr bool kSignsApart = requires { D::signs(block, v); };
  const Block codes = D::kValues > 64 ? block.reloaded() : block;
  GroupSum<fills_bytes(D::kShape)> sums[kJointSlices<D>];
  PW_UNROLL for (auto& sum : sums) sum.start(x.scaling, D::kZero && !kSignsApart);
  PW_UNROLL for (int step = 0; step < Group / 8; ++step) {
    // Where a word's high nibbles are 16 values on, taking them next frees its register.
    const int i = D::kValues == 32 && Group == 32 ? step / 2 + step % 2 * 2 : step;
    const U32 low = splat(x.codes[2 * i]), high = splat(x.codes[2 * i + 1]);
    PW_UNROLL for (int slice = 0; slice < kJointSlices<D>; ++slice) {
      if constexpr (kSignsApart) {
        const Eight sizes = D::sizes(codes.slice(slice), v + 8 * i), signs = D::signs(codes.slice(slice), v + 8 * i);
        sums[slice].add(sizes.low, with_signs(low, signs.low));
        sums[slice].add(sizes.high, with_signs(high, signs.high));
      } else {
        const Eight eight = eight_codes<D>(codes.slice(slice), v + 8 * i);
        sums[slice].add(eight.low, low);
        sums[slice].add(eight.high, high);
      }
    }
  }
  PW_UNROLL for (int slice = 0; slice < kJointSlices<D>; ++slice) totals[slice].add(block.slice(slice), v, sums[slice],
                                                                                    x.scaling);
}

template <class D>
void integer_gemv(const Span* spans, const void* activations, float* sums) {
  constexpr int kGroup = D::kShape.group, kParts = Reading<D>::kParts, kTurns = kSlices / kJointSlices<D>;
  using Codes = typename Reading<D>::Decoder;
  const auto* x = static_cast<const RoundedGroup<kGroup>*>(activations);
  for_each_block<D, kTurns * kParts>(
      spans, sums, [&](const Block& block, uint64_t done, F32* own, auto prefetch) PW_INLINE_LAMBDA {
        for (int turn = 0; turn < rolled(kTurns); ++turn) {
          const int slice = turn * kJointSlices<D>;
          const auto* groups = opaque(x + done / kGroup);
          BlockTotal<Codes> joint[kJointSlices<D>];
          PW_UNROLL for (int i = 0; i < kJointSlices<D>; ++i) joint[i].start(own[slice + i]);
          Reading<D>::for_each_group(
              block.slice(slice), [&](int part) PW_INLINE_LAMBDA { prefetch(turn * kParts + part); },
              [&](const Block& read, int v, int group)
                  PW_INLINE_LAMBDA { add_group<Codes>(read, v, groups[group], joint); });
          PW_UNROLL for (int i = 0; i < kJointSlices<D>; ++i) own[slice + i] =
              joint[i].after(block.slice(slice + i), own[slice + i]);
        }
      });
}

template <class D>
void float_gemv(const Span* spans, const void* activations, float* sums) {
  const auto* x = static_cast<const float*>(activations);
  for_each_block<D, kSlices>(
      spans, sums, [&](const Block& block, int64_t done, F32* own, auto prefetch) PW_INLINE_LAMBDA {
        for (int slice = 0; slice < rolled(kSlices); ++slice) {
          F32 chains[4] = {own[slice]};  // enough independent sums to hide the latency of an FMA
          const float* inputs = opaque(x + done);
          prefetch(slice);
          PW_UNROLL for (int v = 0; v < D::kValues; ++v) {
            chains[v % 4] = fma(D::value(block.slice(slice), v), splat(inputs[v]), chains[v % 4]);
          }
          own[slice] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
        }
      });
}

// The same for values that take few instructions: slices share each broadcast, and the scale comes once for a block.
template <class D>
void unscaled_gemv(const Span* spans, const void* activations, float* sums) {
  constexpr int kStep = 8, kJoint = kJointSlices<D>, kTurns = kSlices / kJoint;
  const auto* x = static_cast<const float*>(activations);
  for_each_block<D, kTurns>(
      spans, sums, [&](const Block& block, int64_t done, F32* own, auto prefetch) PW_INLINE_LAMBDA {
        for (int turn = 0; turn < rolled(kTurns); ++turn) {
          F32 chains[kJoint][2] = {};
          Block rest = block.slice(turn * kJoint);
          prefetch(turn);
          // Unrolled whole, the compiler decodes far ahead and spills.
          for (const float *inputs = x + done, *end = inputs + rolled(D::kValues); inputs < end; inputs += kStep) {
            PW_UNROLL for (int n = 0; n < kStep; ++n) {
              const int v = n / 4 * 4 + n % 2 * 2 + n / 2 % 2;
              PW_UNROLL for (int i = 0; i < kJoint; ++i) {
                chains[i][n % 2] = fma(D::unscaled(rest.slice(i), v), splat(inputs[v]), chains[i][n % 2]);
              }
            }
            rest.bytes += kTileRows * kStep * D::kBytes / D::kValues;
          }
          PW_UNROLL for (int i = 0; i < kJoint; ++i) {
            const int slice = turn * kJoint + i;
            own[slice] = fma(chains[i][0] + chains[i][1], block.slice(slice).header_scale(0), own[slice]);
          }
        }
      });
}

}  // namespace
}  // namespace packweight
