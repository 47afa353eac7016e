// The inner loops of a decoder other than products with packed weights. layer_isa.cpp fills the table.
#pragma once

#include "matrix.h"

namespace packweight {

enum class Activation { silu, gelu_tanh, clamped_swiglu, sigmoid };

// A gated activation: act(gate) * up. `alpha` and `limit` are for gpt-oss's clamped_swiglu.
struct Gating {
  Activation activation;
  float alpha = 0, limit = 0;
};

// One head's cached rows: float16 values, each row times a power of two of its own, so that no value is out of range.
struct CachedRows {
  const uint16_t* halves;
  const float* scales;
  int size, stride;
};

// Up to 16 queries of one key-value head. Query i sees the keys in [first[i], last[i]) that `visible` allows.
struct Queries {
  int count;
  const float* q[kTileRows];
  float* out[kTileRows];
  int32_t first[kTileRows], last[kTileRows];
  float sink[kTileRows];  // a logit that takes weight but has no value; -inf for none
  CachedRows keys, values;
  const uint8_t* visible;  // covers the keys below `masked`; later ones are visible
  int64_t masked;
  float scale, softcap;
  // Results: the logarithm of each softmax's denominator, by which the parts of a split range of keys are weighed.
  float log_total[kTileRows];
};

constexpr int kKeysAtOnce = 48;

// The floats of scratch that `attend` needs.
constexpr int64_t attention_scratch(int64_t key_size, int64_t value_size) {
  return (kTileRows + kKeysAtOnce) * (key_size + value_size + kTileRows);
}

// A recurrent head's state is [blocks][key size][kStateColumns]: each block of its values lies together.
constexpr int kStateColumns = 32;

// For each token: S = decay * S + key * change^T and out = S^T query, for one block of S. The change is
// rate * (value - decay * S^T key) under the delta rule, and otherwise rate * value.
struct Recurrence {
  float* state;
  int key_size, columns;
  int64_t tokens;
  const float *queries, *keys, *values, *decays, *rates;
  int64_t stride;  // from one token to the next in all of those
  float* out;
  int64_t out_stride;
  bool delta_rule;
};

struct LayerKernels {
  float (*sum_squares)(const float* x, int64_t count);
  // result = x * factor * (weight + offset). Without a weight, x * factor.
  void (*weigh)(const float* x, float factor, const float* weight, float offset, int64_t count, float* result);
  void (*add_scaled)(const float* x, float factor, int64_t count, float* sums);
  // Without `up`, the activation alone.
  void (*gate)(Gating gating, const float* gate, const float* up, int64_t count, float* result);
  void (*soft_cap)(float* x, float cap, int64_t count);
  // The largest of some values, which is NaN if any is.
  float (*peak)(const float* x, int64_t count);
  // result = e^((x - peak) * factor). Returns their sum.
  float (*exponentials)(const float* x, float peak, float factor, int64_t count, float* result);

  // Returns the row's scale.
  float (*to_cache)(const float* x, int64_t count, uint16_t* result);
  void (*attend)(Queries& queries, float* scratch);

  // A causal convolution of each channel, in place. Weights and history are [tap][channel], oldest first.
  void (*convolve)(const float* weights, const float* bias, int taps, int64_t channels, float* history,
                   int64_t history_stride, float* x, int64_t x_stride, int64_t tokens);
  void (*recur)(const Recurrence& recurrence);

  // The products of x with 16 rows, whose length is a multiple of 16.
  void (*dots)(const float* rows, int64_t stride, int64_t columns, const float* x, float* sums);
};

}  // namespace packweight
