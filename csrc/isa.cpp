// Types times loops, for one instruction set. The build compiles this file once for each, naming it in PW_ISA.
#include "simd/chosen.h"
// The decoders and the loops build on that.
#include "decoders/floats.h"
#include "decoders/k_quants.h"
#include "decoders/lattice.h"
#include "decoders/nonlinear.h"
#include "decoders/planar.h"
#include "decoders/simple.h"
#include "loops/activations.h"
#include "loops/gemm.h"
#include "loops/headers.h"
#include "loops/probes.h"
#include "loops/transposed.h"

namespace packweight {
namespace {

template <class D>
constexpr Decoder decoder(const char* name) {
  constexpr CodeShape shape = D::kShape;
  if constexpr (requires(Block block) { D::unscaled(block, 0); }) {
    return {name, D::kValues, D::kBytes, shape, unscaled_gemv<D>, nullptr, nullptr};
  } else if constexpr (shape.group == 0) {
    return {name, D::kValues, D::kBytes, shape, float_gemv<D>, unpack_floats<D>, nullptr};
  } else {
    constexpr auto gemm = integer_gemm<shape.group, fills_bytes(shape), shape.zero != 0, shape.offset>;
    return {name, D::kValues, D::kBytes, shape, integer_gemv<D>, unpack_integers<D>, gemm};
  }
}

constexpr Decoder kDecoders[] = {
    decoder<Q4_0>("q4_0"),
    decoder<Q4_1>("q4_1"),
    decoder<Q5_0>("q5_0"),
    decoder<Q5_1>("q5_1"),
    decoder<Q8_0>("q8_0"),
    decoder<Q2_K>("q2_k"),
    decoder<Q3_K>("q3_k"),
    decoder<Q4_K>("q4_k"),
    decoder<Q5_K>("q5_k"),
    decoder<Q6_K>("q6_k"),
    decoder<IQ1_S>("iq1_s"),
    decoder<IQ1_M>("iq1_m"),
    decoder<IQ2_XXS>("iq2_xxs"),
    decoder<IQ2_XS>("iq2_xs"),
    decoder<IQ2_S>("iq2_s"),
    decoder<IQ3_XXS>("iq3_xxs"),
    decoder<IQ3_S>("iq3_s"),
    decoder<IQ4_NL>("iq4_nl"),
    decoder<IQ4_XS>("iq4_xs"),
    decoder<TQ1_0>("tq1_0"),
    decoder<TQ2_0>("tq2_0"),
    decoder<MXFP4>("mxfp4"),
    decoder<NVFP4>("nvfp4"),
    decoder<DividedNVFP4>("nvfp4 divided"),
    decoder<Q1_0>("q1_0"),
    decoder<Q2_0>("q2_0"),
    decoder<Float8>("f8_e4m3"),
    decoder<TinyFloat8>("f8_e4m3 tiny"),
    decoder<RoundedFloat8>("f8_e4m3 rounded"),
    decoder<Float16>("f16"),
    decoder<BFloat16>("bf16"),
    decoder<Float32>("f32"),
    decoder<Uint<2, 32>>("uint2"),
    decoder<Uint<3, 32>>("uint3"),
    decoder<Uint<4, 32>>("uint4"),
    decoder<Uint<5, 32>>("uint5"),
    decoder<Uint<6, 32>>("uint6"),
    decoder<Uint<8, 32>>("uint8"),
    // With a scale for each 16 values.
    decoder<Uint<2, 16>>("uint2/16"),
    decoder<Uint<3, 16>>("uint3/16"),
    decoder<Uint<4, 16>>("uint4/16"),
    decoder<Uint<5, 16>>("uint5/16"),
    decoder<Uint<6, 16>>("uint6/16"),
    decoder<Uint<8, 16>>("uint8/16"),
    decoder<ZeroPointUint<2, 32>>("uint2 with zero points"),
    decoder<ZeroPointUint<3, 32>>("uint3 with zero points"),
    decoder<ZeroPointUint<4, 32>>("uint4 with zero points"),
    decoder<ZeroPointUint<5, 32>>("uint5 with zero points"),
    decoder<ZeroPointUint<6, 32>>("uint6 with zero points"),
    decoder<ZeroPointUint<8, 32>>("uint8 with zero points"),
    decoder<ZeroPointUint<2, 16>>("uint2/16 with zero points"),
    decoder<ZeroPointUint<3, 16>>("uint3/16 with zero points"),
    decoder<ZeroPointUint<4, 16>>("uint4/16 with zero points"),
    decoder<ZeroPointUint<5, 16>>("uint5/16 with zero points"),
    decoder<ZeroPointUint<6, 16>>("uint6/16 with zero points"),
    decoder<ZeroPointUint<8, 16>>("uint8/16 with zero points"),
    decoder<Table<2>>("table2"),
    decoder<Table<3>>("table3"),
    decoder<Table<4>>("table4"),
    decoder<Pair<2>>("pair2"),
    decoder<Pair<3>>("pair3"),
    decoder<Pair<4>>("pair4"),
    decoder<MirroredPair>("mirrored4"),
};

}  // namespace

namespace isa {
namespace layers {
extern const LayerKernels PW_ISA;
}

extern constinit const Kernels PW_ISA{
    .name = PW_STRING(PW_ISA),
    .decoders = kDecoders,
    .layers = layers::PW_ISA,
    .streams = kStreams,
    .to_floats = to_floats,
    .from_floats = from_floats,
    .rotate = rotate,
    .round_activations = round_activations,
    .header_scales = header_scales,
    .header_zeros = header_zeros,
    .expand = expand,
    .float_gemm = float_gemm,
    .transposed = kTransposed,
    .read_memory = read_memory,
    .run_dots = run_dots,
};
}  // namespace isa

}  // namespace packweight
