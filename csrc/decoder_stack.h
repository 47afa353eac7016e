// All decoder layers of a Llama-like model in one call. kernels/decoder_stack.py documents and checks the fields.
#pragma once

#include <vector>

#include "kernels.h"

namespace packweight {

// A dense vector is one of Rows, whose stride is its length. It is absent if it has no data.
struct Norm {
  Rows weight;
  float offset, epsilon;
};

struct ProjectionPart {
  Matrix matrix;
  Rows bias;  // a row for each expert
};

// Matrices that take the same input, with their outputs side by side.
using Projection = std::vector<ProjectionPart>;

struct FeedForward {
  Projection gate_up, down;
  Activation activation;
  float alpha, limit;
  bool interleaved;
};

struct DecoderLayer {
  Norm before_attention, q_norm, k_norm, after_attention, before_mlp, after_mlp;
  Projection qkv, output;
  Rows sinks;
  int heads, kv_heads, head_size;
  int64_t window;
  int rotary;
  bool adjacent_pairs;
  float scale, softcap, residual_scale;
  FeedForward mlp, experts;
  Projection router, mlp_gate;
  int top_k;
  bool renormalise;
};

// float16 [batch, kv_heads, capacity, head_size], of which `held` positions are filled.
struct KeyValueCache {
  uint16_t *keys, *values;
  int64_t capacity, held;
};

// [batch * length, stride], of which the first `pairs` columns are used.
struct Rotary {
  const float *cos, *sin;
  int64_t stride, pairs;
};

struct Step {
  float* hidden;  // [batch, length, width]: the embeddings, and afterwards the result
  int64_t batch, length;
  std::vector<KeyValueCache> caches;
  std::vector<Rotary> rotaries;
  const uint8_t* visible;  // [batch, visible_length], ending with this step's positions; or null
  int64_t visible_length;
  void (*check_interrupt)();  // throws to abandon a long step
};

struct DecoderStack {
  std::vector<DecoderLayer> layers;
  Norm final_norm;

  void run(const Step& step) const;
};

}  // namespace packweight
