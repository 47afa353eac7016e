// What the binding knows about the GGUF encoders, which are compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace packweight {

inline constexpr int kPanelValues = 256;

// The unit of work: one block of 256 values, or eight blocks of 32.
struct Panel {
  const float* values;
  const float* weights;  // of each value's squared error; positive
  const float* grid;     // lattice types: [dimensions, points]
  uint8_t* out;          // zeroed
  // Null without error feedback. Values are rounded in steps of one, or of eight in a lattice type. Row i says how much
  // of value i's miss each later step takes on. Within its own step, it holds the root of the misses' cost.
  const float* spread;  // [kPanelValues][kPanelValues]
  float* rounded;       // with feedback, receives what the codes decode to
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
