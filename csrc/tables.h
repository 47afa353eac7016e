// Lookup tables in the forms that the decoders read.
#pragma once

#include <span>
#include <string_view>

#include "kernels.h"

namespace packweight {

// The three sizes of IQ2's grids, and the nibble that stands for each in the four bytes of a point.
inline constexpr int kIq2Sizes[3] = {8, 25, 43}, kIq2Nibbles[3][4] = {{0, 0, 0, 0}, {6, 5, 9, 5}, {10, 12, 10, 3}};

// The grids of the IQ types come from the gguf package. `points` is [entries][8 or 4].
void set_grid(std::string_view type, std::span<const int8_t> points);

// Null for a type that has none.
const uint8_t* grid_of(std::string_view type);

// Whether bits 6 and 7 of a code are the signs of the first and the second value of its pair.
bool is_mirrored(const float* pairs);

// Whether these 256 values are the map that bitsandbytes always writes.
bool is_usual_nested_map(const float* map);

// Rounds a table of `entries` codes, with one or two values each, to the bytes that decoders/planar.h looks up.
// Returns the value of one step.
float round_table(const float* table, int entries, CodeShape shape, uint8_t* result);

}  // namespace packweight
