// Each GGUF type that we write: its levels, the reach of its search, and the order of its fields.
//
// This file is compiled once for each instruction set, into the namespace ENCODER_ISA. It uses no inline function
// from outside that namespace, because the linker could keep the AVX2 copy of one for every caller.
#include "encoders/block_writer.h"
#include "encoders/lattice_feedback.h"
#include "encoders/scalar_feedback.h"

namespace packweight::ENCODER_ISA {
namespace {

using NonLinear = Table<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using DoubledE2M1 = Table<-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12>;

constexpr Sweep kNonLinearLow{-152, 6, 9}, kNonLinearHigh{96, 6, 7};

// The second half of every encoder. With feedback, `scales` may change to one that `propose` gives.
template <class Levels, int Size>
void find_codes(const Panel& panel, Corrected& corrected, int start, Scales& scales, uint8_t* codes, auto propose) {
  if (panel.spread) return round_with_feedback<Levels, Size>(corrected, start, scales, codes, propose);
  choose_codes<Levels, Size>(panel, start, scales, codes);
}

// Eight blocks of 32 values, each with float16 scales of its own.
template <class Levels>
struct SmallBlocks {
  Scales scales;
  uint8_t codes[kPanelValues];

  SmallBlocks(const Panel& panel, auto search, auto propose) {
    Groups<32> groups;
    groups.read(panel);
    scales = search(groups);
    Corrected corrected(panel);
    find_codes<Levels, 32>(panel, corrected, 0, scales, codes, propose);
  }
};

Scales in_halves(Scales scales) { return {round_to_half(scales.step), round_to_half(scales.offset)}; }

template <class Levels>
SmallBlocks<Levels> symmetric_blocks(const Panel& panel, Sweep low, Sweep high = {}) {
  return {panel, [&](const auto& groups) { return in_halves({search_symmetric<Levels>(groups, low, high)}); },
          [&](Range range, int first) { return in_halves(symmetric_candidates(range, low, high, first)); }};
}

template <class Levels>
SmallBlocks<Levels> affine_blocks(const Panel& panel) {
  static constexpr Sweep kOvershoot{-0.35f, 0.35f, 4};
  return {panel, [](const auto& groups) { return in_halves(search_affine<Levels>(groups, kOvershoot, true)); },
          [](Range range, int first) { return in_halves(affine_candidates<Levels>(range, kOvershoot, first)); }};
}

template <int Bits, bool Affine, class Levels>
void write_nibble_blocks(const Panel& panel, const SmallBlocks<Levels>& blocks) {
  BlockWriter out(panel.out);
  for (int block = 0; block < kLanes; ++block) {
    out.half(blocks.scales.step[block]);
    if (Affine) out.half(blocks.scales.offset[block]);
    if (Bits == 5) out.fields<1, 1>(blocks.codes + 32 * block, 32, 4);
    out.fields<4, 16>(blocks.codes + 32 * block, 32);
  }
}

void q4_0(const Panel& panel) {
  write_nibble_blocks<4, false>(panel, symmetric_blocks<Integers<-8, 7>>(panel, {-9.1f, 0.3f, 8}, {6.6f, 0.4f, 3}));
}

void q5_0(const Panel& panel) {
  write_nibble_blocks<5, false>(panel,
                                symmetric_blocks<Integers<-16, 15>>(panel, {-16.9f, 0.35f, 9}, {14.7f, 0.5f, 2}));
}

void q4_1(const Panel& panel) { write_nibble_blocks<4, true>(panel, affine_blocks<Integers<0, 15>>(panel)); }

void q5_1(const Panel& panel) { write_nibble_blocks<5, true>(panel, affine_blocks<Integers<0, 31>>(panel)); }

void iq4_nl(const Panel& panel) {
  write_nibble_blocks<4, false>(panel, symmetric_blocks<NonLinear>(panel, kNonLinearLow, kNonLinearHigh));
}

// -128 is left unused: integer kernels negate codes.
void q8_0(const Panel& panel) {
  auto blocks = symmetric_blocks<Integers<-127, 127>>(panel, {-126.2f, 0.8f, 4});
  for (uint8_t& code : blocks.codes) code -= 127;
  BlockWriter out(panel.out);
  for (int block = 0; block < kLanes; ++block) {
    out.half(blocks.scales.step[block]).fields<8, 32>(blocks.codes + 32 * block, 32);
  }
}

// The step is a power of two: the one that puts the peak between levels 8 and 16, or a neighbour.
Floats usual_power(Floats peaks) { return max(Floats(Ints(peaks) & 0x7f800000) / 8, splat(0x1p-125f)); }

void mxfp4(const Panel& panel) {
  const auto propose = [](Range range, int) {
    return Scales{usual_power(splat(range.peak())) * Floats{1, 1, 2, 0.5f, 1, 1, 1, 1}};
  };
  const auto search = [](const Groups<32>& groups) {
    const Floats usual = usual_power(groups.peaks());
    Floats best = usual, least = squared_error<DoubledE2M1>(groups, {usual});
    const Floats neighbours[] = {usual * 2, usual / 2};
    for (const Floats step : neighbours) {
      const Floats error = squared_error<DoubledE2M1>(groups, {step});
      best = error < least ? step : best;
      least = min(error, least);
    }
    return Scales{best};
  };
  SmallBlocks<DoubledE2M1> blocks(panel, search, propose);
  for (uint8_t& code : blocks.codes) code = code >= 7 ? code - 7 : 8 | (7 - code);  // sign and magnitude
  const Ints exponents = (Ints(blocks.scales.step) >> 23) + 1;
  BlockWriter out(panel.out);
  for (int block = 0; block < kLanes; ++block) {
    out.integer(exponents[block], 1).fields<4, 16>(blocks.codes + 32 * block, 32);
  }
}

// A block of 256 values whose groups have integer scales. `steps` and `offsets` count from the lowest multiple.
template <class Levels, class Multiples, int Size>
struct NestedBlock {
  static constexpr int kGroups = kPanelValues / Size, kBatches = kGroups / kLanes;
  static constexpr bool kAffine = Levels::kLow == 0;
  float d, dmin;
  uint8_t steps[kGroups], offsets[kGroups], codes[kPanelValues];

  NestedBlock(const Panel& panel, Sweep sweep, Sweep high = {}) {
    Groups<Size> groups[kBatches];
    Scales free[kBatches];
    for (int batch = 0; batch < kBatches; ++batch) {
      groups[batch].read(panel, batch * kLanes * Size);
      if constexpr (kAffine)
        free[batch] = search_affine<Levels>(groups[batch], sweep, false);
      else
        free[batch] = {search_symmetric<Levels>(groups[batch], sweep, high)};
    }
    const NestedScales<Size> scales = nest_scales<Levels, Multiples, kAffine>(groups, free);
    d = scales.d;
    dmin = scales.dmin;
    const auto multiples = [&](Scales wanted) {
      return Scales{Multiples::nearest(wanted.step * reciprocal_or_zero(splat(d))),
                    kAffine ? Multiples::nearest(wanted.offset * reciprocal_or_zero(splat(-dmin))) : Floats{}};
    };
    const auto propose = [&](Range range, int first) {
      const Scales whole = multiples(kAffine ? affine_candidates<Levels>(range, sweep, first)
                                             : symmetric_candidates(range, sweep, high, first));
      return Scales{d * whole.step, -dmin * whole.offset};
    };
    Corrected corrected(panel);
    for (int batch = 0; batch < kBatches; ++batch) {
      Scales chosen = scales[batch];
      find_codes<Levels, Size>(panel, corrected, batch * kLanes * Size, chosen, codes, propose);
      const Scales whole = panel.spread ? multiples(chosen) : Scales{scales.steps[batch], scales.offsets[batch]};
      for (int lane = 0; lane < kLanes; ++lane) {
        steps[batch * kLanes + lane] = uint8_t(whole.step[lane] - Multiples::kLow);
        offsets[batch * kLanes + lane] = uint8_t(whole.offset[lane]);
      }
    }
  }
};

void q2_k(const Panel& panel) {
  const NestedBlock<Integers<0, 3>, Integers<0, 15>, 16> block(panel, {-0.15f, 0.35f, 4});
  BlockWriter out(panel.out);
  for (int group = 0; group < 16; ++group) out.integer(block.steps[group] | block.offsets[group] << 4, 1);
  out.fields<2, 32>(block.codes, 256).half(block.d).half(block.dmin);
}

void q3_k(const Panel& panel) {
  const NestedBlock<Integers<-4, 3>, Integers<-32, 31>, 16> block(panel, {-5.1f, 0.3f, 7}, {2.7f, 0.4f, 3});
  BlockWriter out(panel.out);
  out.fields<1, 32>(block.codes, 256, 2).fields<2, 32>(block.codes, 256);
  out.fields<4, 8>(block.steps, 16).fields<2, 4>(block.steps, 16, 4).half(block.d);
}

template <int Bits>
void q4_k_or_q5_k(const Panel& panel) {
  const NestedBlock<Integers<0, (1 << Bits) - 1>, Integers<0, 63>, 32> block(panel, {-0.3f, 0.4f, 3});
  BlockWriter out(panel.out);
  out.half(block.d).half(block.dmin);
  // The last four groups keep their top two bits above those of the first four.
  for (int i = 0; i < 4; ++i) out.integer(block.steps[i] | block.steps[i + 4] >> 4 << 6, 1);
  for (int i = 0; i < 4; ++i) out.integer(block.offsets[i] | block.offsets[i + 4] >> 4 << 6, 1);
  for (int i = 4; i < 8; ++i) out.integer((block.steps[i] & 15) | (block.offsets[i] & 15) << 4, 1);
  if (Bits == 5) out.fields<1, 32>(block.codes, 256, 4);
  out.fields<4, 32>(block.codes, 256);
}

void q6_k(const Panel& panel) {
  NestedBlock<Integers<-32, 31>, Integers<-128, 127>, 16> block(panel, {-32.4f, 0.7f, 8});
  for (uint8_t& step : block.steps) step -= 128;
  BlockWriter out(panel.out);
  out.fields<4, 64>(block.codes, 256).fields<2, 32>(block.codes, 256, 4).fields<8, 16>(block.steps, 16).half(block.d);
}

void iq4_xs(const Panel& panel) {
  const NestedBlock<NonLinear, Integers<-32, 31>, 32> block(panel, kNonLinearLow, kNonLinearHigh);
  BlockWriter out(panel.out);
  out.half(block.d).fields<2, 1>(block.steps, 8, 4).fields<4, 1>(block.steps, 8).fields<4, 16>(block.codes, 256);
}

// One step for 256 values. Starting from the peak keeps weights that are already ternary exactly as they are.
struct TernaryBlock {
  using Levels = Integers<-1, 1>;
  float d = 0;
  uint8_t codes[kPanelValues];

  explicit TernaryBlock(const Panel& panel) {
    Groups<32> groups;
    groups.read(panel);
    float step = d = abs(peak(groups.peaks())), best_gain = 0;
    for (int attempt = 0; attempt < 16; ++attempt, step *= 0.85f) {
      const Moments sums = moments<Levels>(groups, {splat(step)});
      const float fitted = sum(sums.xq) / sum(sums.qq), gain = fitted * sum(sums.xq);
      if (gain > best_gain) d = fitted, best_gain = gain;
    }
    d = round_to_half(d);
    Scales scales{splat(d)};
    Corrected corrected(panel);
    find_codes<Levels, 32>(panel, corrected, 0, scales, codes, [&](Range, int) { return Scales{splat(d)}; });
  }
};

void tq1_0(const Panel& panel) {
  const TernaryBlock block(panel);
  BlockWriter out(panel.out);
  out.trits(block.codes, 32, 5).trits(block.codes + 160, 16, 5).trits(block.codes + 240, 4, 4).half(block.d);
}

void tq2_0(const Panel& panel) {
  const TernaryBlock block(panel);
  BlockWriter(panel.out).fields<2, 32>(block.codes, 256).half(block.d);
}

constexpr Lattice kIq2Xxs{
    .dimensions = 8, .points = 256, .group = 32, .unit = 0.125f, .even_signs = true, .typical = 22};
constexpr Lattice kIq2Xs{
    .dimensions = 8, .points = 512, .group = 16, .unit = 0.125f, .even_signs = true, .typical = 23};
constexpr Lattice kIq2S{
    .dimensions = 8, .points = 1024, .group = 16, .unit = 0.125f, .even_signs = false, .typical = 23};
constexpr Lattice kIq3Xxs{
    .dimensions = 4, .points = 256, .group = 32, .unit = 0.25f, .even_signs = true, .typical = 26};
constexpr Lattice kIq3S{.dimensions = 4, .points = 512, .group = 32, .unit = 1, .even_signs = false, .typical = 6.5f};

// The word that closes a group of 32 in both XXS types: four fields of 7 signs, then the scale.
template <class Block>
uint32_t signs_and_scale(const Block& block, int group) {
  uint32_t word = uint32_t(block.scales[group]) << 28;
  for (int i = 0; i < 4; ++i) word |= block.signs[4 * group + i] << 7 * i;
  return word;
}

void iq2_xxs(const Panel& panel) {
  const auto block = lattice_block<kIq2Xxs>(panel);
  BlockWriter out(panel.out);
  out.half(block.d);
  for (int group = 0; group < 8; ++group) {
    out.fields<8, 1>(block.points + 4 * group, 4).integer(signs_and_scale(block, group), 4);
  }
}

void iq2_xs(const Panel& panel) {
  const auto block = lattice_block<kIq2Xs>(panel);
  BlockWriter out(panel.out);
  out.half(block.d);
  for (int i = 0; i < 32; ++i) out.integer(block.points[i] | block.signs[i] << 9, 2);
  out.fields<4, 1>(block.scales, 16);
}

void iq2_s(const Panel& panel) {
  const auto block = lattice_block<kIq2S>(panel);
  BlockWriter out(panel.out);
  out.half(block.d).fields<8, 1>(block.points, 32).fields<8, 1>(block.signs, 32);
  out.fields<2, 1>(block.points, 32, 8).fields<4, 1>(block.scales, 16);
}

void iq3_xxs(const Panel& panel) {
  const auto block = lattice_block<kIq3Xxs>(panel);
  BlockWriter out(panel.out);
  out.half(block.d).fields<8, 1>(block.points, 64);
  for (int group = 0; group < 8; ++group) out.integer(signs_and_scale(block, group), 4);
}

void iq3_s(const Panel& panel) {
  const auto block = lattice_block<kIq3S>(panel);
  BlockWriter out(panel.out);
  out.half(block.d).fields<8, 1>(block.points, 64).fields<1, 1>(block.points, 64, 8);
  out.fields<8, 1>(block.signs, 32).fields<4, 1>(block.scales, 8);
}

}  // namespace

const BlockEncoder kEncoders[] = {
    {"q4_0", 32, 18, q4_0},
    {"q4_1", 32, 20, q4_1},
    {"q5_0", 32, 22, q5_0},
    {"q5_1", 32, 24, q5_1},
    {"q8_0", 32, 34, q8_0},
    {"iq4_nl", 32, 18, iq4_nl},
    {"mxfp4", 32, 17, mxfp4},
    {"q2_k", 256, 84, q2_k},
    {"q3_k", 256, 110, q3_k},
    {"q4_k", 256, 144, q4_k_or_q5_k<4>},
    {"q5_k", 256, 176, q4_k_or_q5_k<5>},
    {"q6_k", 256, 210, q6_k},
    {"iq4_xs", 256, 136, iq4_xs},
    {"tq1_0", 256, 54, tq1_0},
    {"tq2_0", 256, 66, tq2_0},
    {"iq2_xxs", 256, 66, iq2_xxs, kIq2Xxs.dimensions, kIq2Xxs.points},
    {"iq2_xs", 256, 74, iq2_xs, kIq2Xs.dimensions, kIq2Xs.points},
    {"iq2_s", 256, 82, iq2_s, kIq2S.dimensions, kIq2S.points},
    {"iq3_xxs", 256, 98, iq3_xxs, kIq3Xxs.dimensions, kIq3Xxs.points},
    {"iq3_s", 256, 110, iq3_s, kIq3S.dimensions, kIq3S.points},
    {},
};

}  // namespace packweight::ENCODER_ISA
