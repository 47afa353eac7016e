// A panel is part of a tile, decoded once into the first-level cache to be used for many tokens.
#pragma once

#include "loops/gemv.h"

namespace packweight {
namespace {

template <int Group>
struct PanelGroup {
  U32 codes[Group / 4][kSlices];
  F32 scale[kSlices], offset[kSlices];
};

static_assert(sizeof(PanelGroup<32>) == panel_bytes(32) && sizeof(PanelGroup<16>) == panel_bytes(16));

template <class D>
void unpack_integers(const Span& given, bool for_gemm, void* result) {
  constexpr int kGroup = D::kShape.group, kGroups = D::kValues / kGroup;
  using Codes = typename Reading<D>::Decoder;
  const Span span = given;
  PanelGroup<kGroup>* __restrict panel = static_cast<PanelGroup<kGroup>*>(result);
  const uint8_t* bytes = span.blocks;
  for (int64_t done = 0; done < span.columns; done += D::kValues, bytes += kTileRows * D::kBytes, panel += kGroups) {
    for (int slice = 0; slice < rolled(kSlices); ++slice) {
      const Block whole{bytes, slice * kLanes, span.column + done, span};
      Reading<D>::for_each_group(
          whole, [](int) {},
          [&](const Block& block, int v, int group) PW_INLINE_LAMBDA {
            const Block source = Codes::kValues > 2 * kGroup ? block.reloaded() : block;
            Eight codes[kGroup / 8];  // all loads come before the stores, which might alias them
            PW_UNROLL for (int i = 0; i < kGroup / 8; ++i) codes[i] = eight_codes<Codes>(source, v + 8 * i);
            const F32 scale = Codes::scale(block, v);
            if constexpr (D::kShape.offset) {
              panel[group].offset[slice] = for_gemm ? centred_offset<D>(block, v, scale) : D::offset(block, v);
            }
            panel[group].scale[slice] = scale;
            PW_UNROLL for (int i = 0; i < kGroup / 4; ++i) panel[group].codes[i][slice] =
                i % 2 ? codes[i / 2].high : codes[i / 2].low;
          });
    }
  }
}

template <class D>
void unpack_floats(const Span& source, bool, void* result) {
  const Span span = source;
  F32* __restrict panel = static_cast<F32*>(result);
  const uint8_t* bytes = span.blocks;
  for (int64_t done = 0; done < span.columns; done += D::kValues, bytes += kTileRows * D::kBytes) {
    for (int slice = 0; slice < rolled(kSlices); ++slice) {
      const Block block{bytes, slice * kLanes, span.column + done, span};
      prefetch_part<D, kSlices>(bytes, slice);
      PW_UNROLL for (int v = 0; v < D::kValues; ++v) panel[(done + v) * kSlices + slice] = D::value(block, v);
    }
  }
}

// Where there are permutes, two of them are several times faster than a gather.
PW_INLINE F32 one_of_sixteen(const float* values, U32 indices) {
  if constexpr (kLanes < 8) return F32(gather(values, indices));
  return indices & 8 ? one_of_eight(values + 8, indices) : one_of_eight(values, indices);
}

template <int Group, Lookup How, bool Sixteen = false>
void expand_codes(const void* source, int64_t codes, CodeShape shape, const float* table, const Span& span,
                  F32* result) {
  constexpr int kPerCode = How == Lookup::pair ? 2 : 1;
  const auto* panel = static_cast<const PanelGroup<Group>*>(source);
  // Table indices and codes with zero points were unpacked as uint codes, whose reach is half their range.
  const int shift = shape.offset ? 0 : (How == Lookup::none ? 0 : shape.reach) - shape.zero;
  for (int64_t done = 0; done < codes; done += Group, ++panel) {
    for (int slice = 0; slice < kSlices; ++slice) {
      const Block block{nullptr, slice * kLanes, span.column + done * kPerCode, span};
      const F32 offset = shape.offset ? panel->offset[slice] : -F32{};
      const F32 zero = How == Lookup::less_zero_point ? block.negated_zero_point(0) : F32{};
      for (int i = 0; i < Group / 4; ++i) {
        const U32 four = add_to_bytes(panel->codes[i][slice], shift);
        const F32 scale = How == Lookup::pair ? block.header_scale(8 * i) : panel->scale[slice];
        F32* out = result + (done + 4 * i) * kPerCode * kSlices + slice;
        PW_UNROLL for (int byte = 0; byte < 4; ++byte) {
          if constexpr (How == Lookup::none) {
            out[byte * kSlices] = to_float(I32(four << (24 - 8 * byte)) >> 24) * scale + offset;
          } else if constexpr (How == Lookup::less_zero_point) {
            out[byte * kSlices] = (to_float(four >> 8 * byte & 255) + zero) * scale;
          } else if constexpr (Sixteen) {
            out[byte * kSlices] = one_of_sixteen(table, four >> 8 * byte & 15) * scale;
          } else {
            PW_UNROLL for (int part = 0; part < kPerCode; ++part) {
              out[(byte * kPerCode + part) * kSlices] =
                  F32(gather(table + part, (four >> 8 * byte & 255) * kPerCode)) * scale;
            }
          }
        }
      }
    }
  }
}

void expand(const void* panel, int64_t codes, CodeShape shape, Lookup lookup, const float* table, const Span& span,
            Float rounding, float* result) {
  const auto single = shape.reach == 8 ? expand_codes<32, Lookup::single, true> : expand_codes<32, Lookup::single>;
  const auto less =
      shape.group == 32 ? expand_codes<32, Lookup::less_zero_point> : expand_codes<16, Lookup::less_zero_point>;
  const auto loop = lookup == Lookup::pair              ? expand_codes<32, Lookup::pair>
                    : lookup == Lookup::single          ? single
                    : lookup == Lookup::less_zero_point ? less
                    : shape.group == 32                 ? expand_codes<32, Lookup::none>
                                                        : expand_codes<16, Lookup::none>;
  F32* values = reinterpret_cast<F32*>(result);
  loop(panel, codes, shape, table, span, values);
  if (rounding == Float::f32) return;
  for (int64_t i = 0; i < span.columns * kSlices; ++i) {
    values[i] = rounding == Float::f16 ? widen(narrow(values[i])) : F32(round_to_bfloat(values[i]));
  }
}

}  // namespace
}  // namespace packweight
