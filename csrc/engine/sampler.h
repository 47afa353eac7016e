// Chooses a token from logits. engine/sampler.py documents the settings.
#pragma once

#include <cstdint>
#include <span>

namespace packweight::engine {

struct Sampling {
  float temperature;  // 0 takes the likeliest token
  int64_t top_k;      // 0 for all
  double top_p;
  float min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

struct Penalised {
  int64_t token, count;  // how often it was generated; 0 for a token of the prompt alone
};

// `chance` is uniform in [0, 1). The logits are changed.
int64_t sample(std::span<float> logits, const Sampling& sampling, std::span<const Penalised> seen,
               std::span<const int64_t> suppressed, double chance);

}  // namespace packweight::engine
