// What the binding knows about the GGUF encoders, which are compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace packweight {

inline constexpr int kPanelValues = 256;
inline constexpr int kScaleSpan = 16;  // the smallest group of any type

// The unit of work: one block of 256 values, or eight blocks of 32.
struct Panel {
  const float* values;
  const float* weights;  // of each value's squared error; positive
  const float* grid;     // lattice types: [dimensions, points]
  uint8_t* out;          // zeroed
  // For error feedback, which settles a block's scales before its codes. Lattice types use neither.
  const float* targets;  // what the codes should come near; the scales are fitted to `values`
  float* scales;         // receives a step and an offset for every kScaleSpan values
};

struct BlockEncoder {
  const char* name;
  int block_values, block_bytes;
  void (*encode)(const Panel&);
  int grid_dimensions = 0, grid_points = 0;
};

[[noreturn]] void throw_scale_overflow();

// Each list ends with an entry that has no name.
namespace baseline {
extern const BlockEncoder kEncoders[];
}
namespace avx2 {
extern const BlockEncoder kEncoders[];
}

}  // namespace packweight
