#include "tables.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace packweight {
namespace {

struct Grid {
  std::string_view type;
  size_t entries, width;
  uint32_t words[2048] = {};
};

Grid grids[] = {{"iq1_s", 2048, 8}, {"iq1_m", 2048, 8},  {"iq2_xxs", 256, 8}, {"iq2_xs", 512, 8},
                {"iq2_s", 1024, 8}, {"iq3_xxs", 256, 4}, {"iq3_s", 512, 4}};

Grid* find_grid(std::string_view type) {
  for (Grid& grid : grids) {
    if (grid.type == type) return &grid;
  }
  return nullptr;
}

// No call into libm, and defined for any input.
float nearest_whole(float value) { return (value + 0x1.8p23f) - 0x1.8p23f; }

// With few entries, some steps happen to fit all of them much better than the finest step does.
float best_step(std::span<const float> values, int reach) {
  constexpr int kCandidates = 32;
  float peak = 0;
  for (float value : values) peak = std::abs(value) <= peak || std::isnan(peak) ? peak : std::abs(value);
  if (peak == 0 || values.size() > 32) return peak ? peak / reach : 1;
  float inverses[kCandidates], errors[kCandidates] = {};
  for (int i = 0; i < kCandidates; ++i) inverses[i] = reach / peak * (1 - i / 128.0f);
  for (float value : values) {
    const float weight = 1.25f - std::abs(value) / peak;  // the outer entries are the rare ones
    for (int i = 0; i < kCandidates; ++i) {
      const float miss = nearest_whole(value * inverses[i]) - value * inverses[i];
      errors[i] += weight * miss * miss;
    }
  }
  for (int i = 0; i < kCandidates; ++i) errors[i] /= (1 - i / 128.0f) * (1 - i / 128.0f);
  return 1 / inverses[std::min_element(errors, errors + kCandidates) - errors];
}

}  // namespace

void set_grid(std::string_view type, std::span<const int8_t> points) {
  Grid* grid = find_grid(type);
  if (!grid || points.size() != grid->entries * grid->width) throw Refusal("not the grid of an IQ type");
  for (size_t entry = 0; entry < grid->entries; ++entry) {
    uint32_t word = 0;
    for (size_t i = 0; i < grid->width; ++i) {
      const int value = points[entry * grid->width + i];
      const uint32_t field = grid->width == 4          ? value
                             : type.starts_with("iq1") ? 2 * (value + 1)
                                                       : kIq2Nibbles[std::clamp(value / 16, 0, 2)][i % 4];
      word |= field << (i % 4 * 8 + i / 4 * 4);
    }
    grid->words[entry] = word;
  }
}

const uint8_t* grid_of(std::string_view type) {
  const Grid* grid = type.starts_with("iq") ? find_grid(type) : nullptr;
  return grid ? reinterpret_cast<const uint8_t*>(grid->words) : nullptr;
}

bool is_mirrored(const float* pairs) {
  int mismatches = 0;
  for (int i = 0; i < 128; i += 2) {
    const float x = pairs[i], y = pairs[i + 1];
    mismatches += (x < 0) | (y < 0) | (pairs[128 + i] != -x) | (pairs[129 + i] != y) | (pairs[256 + i] != x) |
                  (pairs[257 + i] != -y) | (pairs[384 + i] != -x) | (pairs[385 + i] != -y);
  }
  return !mismatches;
}

bool is_usual_nested_map(const float* map) {
  static const auto usual = [] {
    std::array<float, 256> values{};
    for (int e = 0; e < 7; ++e) {
      for (int j = 0; j < 1 << e; ++j) {
        const double size = std::pow(10, e - 6) * (0.1 + 0.9 * (j + 0.5) / (1 << e));
        values[127 + (1 << e) + j] = float(size), values[127 - (1 << e) - j] = float(-size);
      }
    }
    values[255] = 1;
    return values;
  }();
  int mismatches = 0;
  for (int i = 0; i < 256; ++i) mismatches += !(std::abs(map[i] - usual[i]) <= 1e-5f * std::abs(usual[i]));
  return !mismatches;
}

float round_table(const float* table, int entries, CodeShape shape, uint8_t* result) {
  const int parts = shape.paired ? 2 : 1;
  const float step = best_step({table, size_t(entries * parts)}, shape.reach), inverse = 1 / step;
  for (int part = 0; part < parts; ++part) {
    uint8_t* bytes = result + part * entries;
    for (int i = 0; i < entries; ++i) {
      const float steps = nearest_whole(table[i * parts + part] * inverse);
      bytes[i] = uint8_t((std::abs(steps) <= shape.reach ? int(steps) : 0) + shape.zero);
    }
    for (int i = entries - 1; i >= 16; --i) bytes[i] ^= i % 128 < 16 ? 0 : bytes[i - 16];  // see long_lookup
  }
  return step;
}

}  // namespace packweight
