// One token times a tile, straight from the packed bytes. It should run as fast as memory delivers them.
#pragma once

#include "decoders/block.h"

namespace packweight {
namespace {

template <int Group>
struct RoundedGroup {
  uint32_t codes[Group / 4];
  GroupFacts facts;
};

// The exact sum of a group's (code - zero) * activation.
template <bool FullBytes>
struct GroupSum {
  Sum sum;

  PW_INLINE void start(const GroupFacts& facts, bool has_zero) { sum = Sum(splat(has_zero ? facts.start : 0)); }
  PW_INLINE void add(U32 codes, U32 x) { sum = dot(sum, codes, x); }
  PW_INLINE F32 value() const { return to_float(total(sum)); }
};

template <>
struct GroupSum<true> {
  I32 sum;

  PW_INLINE void start(const GroupFacts&, bool) { sum = I32{}; }
  PW_INLINE void add(auto codes, U32 x) { sum = signed_dot(sum, codes, x); }
  PW_INLINE F32 value() const { return to_float(sum); }
};

constexpr bool fills_bytes(CodeShape shape) { return kSums16 && shape.reach > kReachOf16BitSums; }

// The sums are taken around the zero code, which a format with offsets does not have.
template <class D>
PW_INLINE F32 centred_offset(const Block& block, int v, F32 scale) {
  return D::kZero ? fma(scale, splat(float(D::kZero)), D::offset(block, v)) : D::offset(block, v);
}

// Hardware prefetchers stop at page boundaries and keep too few lines in flight for one core to draw its share of
// the bandwidth. This asks for one of `Parts` parts of the block that lies this far ahead.
constexpr int kPrefetchDistance = 2048;

template <class D, int Parts>
PW_INLINE void prefetch_part(const uint8_t* block, int part) {
  constexpr int kLines = ceil_div(kTileRows * D::kBytes, 64 * Parts);
  PW_UNROLL for (int line = 0; line < kLines; ++line) {
    __builtin_prefetch(block + kPrefetchDistance + part * (kTileRows * D::kBytes / Parts) + 64 * line);
  }
}

template <class D>
void integer_gemv(const Span& span, const void* activations, float* sums) {
  constexpr int kGroup = D::kShape.group, kGroups = D::kValues / kGroup;
  const auto* x = static_cast<const RoundedGroup<kGroup>*>(activations);
  const uint8_t* bytes = span.blocks;
  F32 totals[kSlices] = {};
  for (int64_t done = 0; done < span.columns; done += D::kValues, bytes += kTileRows * D::kBytes, x += kGroups) {
    for (int slice = 0; slice < kSlices; ++slice) {
      const Block block{bytes, slice * kLanes, span.column + done, span};
      F32 block_total = totals[slice];
      PW_UNROLL for (int group = 0; group < kGroups; ++group) {
        prefetch_part<D, kSlices * kGroups>(bytes, slice * kGroups + group);
        const int v = group * kGroup;
        const GroupFacts& facts = x[group].facts;
        GroupSum<fills_bytes(D::kShape)> sum;
        sum.start(facts, D::kZero);
        const Block codes = kGroups > 2 ? block.afresh() : block;
        PW_UNROLL for (int i = 0; i < kGroup / 4; ++i) sum.add(D::codes(codes, v + 4 * i), splat(x[group].codes[i]));
        const F32 scale = D::scale(block, v);
        block_total = fma(sum.value(), scale * facts.scale, block_total);
        if constexpr (D::kShape.offset)
          block_total = fma(centred_offset<D>(block, v, scale), splat(facts.sum), block_total);
      }
      totals[slice] = block_total;
    }
  }
  for (int slice = 0; slice < kSlices; ++slice)
    store(sums + slice * kLanes, load<F32>(sums + slice * kLanes) + totals[slice]);
}

template <class D>
void float_gemv(const Span& span, const void* activations, float* sums) {
  constexpr int kChains = 4;  // enough independent sums to hide the latency of an FMA
  const auto* x = static_cast<const float*>(activations);
  const uint8_t* bytes = span.blocks;
  F32 totals[kSlices][kChains] = {};
  for (int64_t done = 0; done < span.columns; done += D::kValues, bytes += kTileRows * D::kBytes) {
    PW_UNROLL for (int v = 0; v < D::kValues; v += kChains) {
      prefetch_part<D, D::kValues / kChains>(bytes, v / kChains);
      PW_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        const Block block{bytes, slice * kLanes, span.column + done, span};
        PW_UNROLL for (int i = 0; i < kChains; ++i) {
          totals[slice][i] = fma(D::value(block, v + i), splat(x[done + v + i]), totals[slice][i]);
        }
      }
    }
  }
  for (int slice = 0; slice < kSlices; ++slice) {
    F32 sum = load<F32>(sums + slice * kLanes);
    for (F32 chain : totals[slice]) sum += chain;
    store(sums + slice * kLanes, sum);
  }
}

}  // namespace
}  // namespace packweight
