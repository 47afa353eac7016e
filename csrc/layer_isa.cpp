// The loops of a decoder's layers, for one instruction set. The build compiles this file once for each.
#include "simd/chosen.h"
// The loops build on that.
#include "loops/attention.h"
#include "loops/layers.h"
#include "loops/recurrent.h"

namespace packweight::isa::layers {

extern constinit const LayerKernels PW_ISA{
    .sum_squares = sum_squares,
    .weigh = weigh,
    .add_scaled = add_scaled,
    .gate = gate,
    .soft_cap = soft_cap,
    .peak = peak,
    .exponentials = exponentials,
    .to_cache = to_cache,
    .attend = attend,
    .convolve = convolve,
    .recur = recur,
    .dots = dots,
};

}  // namespace packweight::isa::layers
