// A decoder as the CPU runs it. engine/decoder.py documents each field, and engine/checks.py checks the sizes.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"

namespace packweight::engine {

// Dense values, read where they lie. Absent if it has no data.
struct Vector {
  const void* data = nullptr;
  Float type = Float::f32;
  int64_t size = 0;

  explicit operator bool() const { return data; }
  const void* at(int64_t index) const { return static_cast<const char*>(data) + index * size_of(type); }

  float operator[](int64_t index) const {
    if (type == Float::f32) return static_cast<const float*>(data)[index];
    float value;
    kernels().to_floats(at(index), type, 1, &value);
    return value;
  }
};

struct Norm {
  Vector weight;
  int64_t size = 0;  // 0 for no norm
  float epsilon = 0, offset = 0, factor = 1;

  explicit operator bool() const { return size; }
};

struct LowRank {
  Dense down, up;
  float scale;
};

struct Linear {
  std::vector<Matrix> packed;  // joined by rows; none if the weight is dense
  Dense dense;
  Vector bias;  // a row for each expert
  std::vector<LowRank> low_rank;
  int64_t outputs = 0;
};

struct Projection {
  std::vector<Linear> layers;
  std::vector<int32_t> order;
  int64_t outputs = 0;

  explicit operator bool() const { return outputs; }
};

enum class Pairs { halves, adjacent, adjacent_to_halves };

struct Rotation {
  int table;  // or -1
  Pairs pairs;
};

struct Attention {
  Projection input, output;
  int heads, kv_heads, key_size, value_size;
  Norm q_norm, k_norm, v_norm;
  Vector sinks;
  int64_t window;
  Rotation rotation;
  float scale, softcap, clip;
  bool gated, values_are_keys;
  int source;  // the layer whose keys and values it reads, or -1 for its own
};

struct LatentAttention {
  Projection input, query, absorb, expand, output;
  int heads, latent_size, plain_size, rotary_size, value_size;
  Norm q_norm, latent_norm;
  Rotation rotation;
  float scale;
};

struct Convolution {
  Vector weight, bias;
  int64_t channels;
  int taps;
};

struct ShortConvolution {
  Projection input, output;
  Convolution convolution;
};

// What the gated delta net and Mamba 2 share.
struct StateSpace {
  Projection input, output;
  Convolution convolution;
  int heads, key_heads, key_size, value_size;
  Vector log_decay, step_bias;
  Norm norm;
};

struct DeltaNet : StateSpace {};

struct Mamba2 : StateSpace {
  Vector skip;
};

struct FeedForward {
  Projection gate_up, down;
  Gating gating;
  std::optional<float> cutoff;
};

struct Router {
  Projection logits;
  Norm norm;
  int top_k, groups, top_groups, group_best;
  bool sigmoid, renormalise;
  Vector bias, expert_scales;
  float scale;
};

struct Experts {
  Router router;
  FeedForward network;
  Norm before, after, after_shared;
  Projection shared_gate;
};

struct LayerInput {
  Projection gate, output;
  Gating gating;
  Norm norm;
};

struct AltUp {
  Norm router_norm;
  Projection router, prediction, correction, laurel_down, laurel_up;
  Norm laurel_norm;
  Vector output_scale;
};

struct Layer {
  std::variant<Attention, LatentAttention, ShortConvolution, DeltaNet, Mamba2> mixer;
  Norm before_mixer, after_mixer, before_feed_forward, after_feed_forward;
  std::optional<FeedForward> mlp;
  std::optional<Experts> experts;
  float residual_scale;
  Vector output_scale;
  std::optional<LayerInput> layer_input;
  std::optional<AltUp> altup;
};

struct LayerInputs {
  Projection projection;
  Norm norm;
  float projection_scale, scale;
};

struct Streams {
  std::vector<Projection> spread, gather;
  int active;
};

struct Decoder {
  std::vector<Layer> layers;
  Norm norm;
  int64_t width;
  float embedding_scale;
  std::vector<int64_t> rotary_pairs;
  std::optional<LayerInputs> layer_inputs;
  std::optional<Streams> streams;
};

struct Embedding {
  Linear table;
  float scale;
};

struct Rotary {
  Vector frequencies;
  float scale;
};

// What turns tokens into a decoder's inputs, and its outputs into logits.
struct Ends {
  Embedding embedding;
  std::optional<Embedding> layer_embedding;
  std::vector<Rotary> rotaries;
  Projection head;
  float logit_scale, softcap;
};

}  // namespace packweight::engine
