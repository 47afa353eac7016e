// Mixers whose state has a fixed size: a short convolution, the gated delta net and Mamba 2.
#include <cmath>

#include "engine/pass.h"

namespace packweight::engine {
namespace {

constexpr int64_t kTaskChannels = 512;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

// As in transformers, which leaves a step of one token alone.
void Pass::clear_padding(const Rows& x, int64_t columns) {
  for (const Segment& segment : segments) {
    for (int64_t i = 0; segment.sequence->count > 1 && i < segment.count; ++i) {
      if (segment.is_padding(i)) std::fill_n(x.floats(segment.row + i), columns, 0.0f);
    }
  }
}

void Pass::convolve(const Convolution& convolution, const Rows& x, bool with_silu) {
  const int64_t pieces = ceil_div(convolution.channels, kTaskChannels), taps = convolution.taps;
  parallel_for(std::ssize(segments) * pieces, [&](int64_t task) {
    const Segment& segment = segments[task / pieces];
    const int64_t channel = task % pieces * kTaskChannels,
                  count = std::min(kTaskChannels, convolution.channels - channel);
    Workspace& workspace = Workspace::mine();
    const float* stored = floats_of(convolution.weight, channel * taps, count * taps, workspace.row);
    float *weights = workspace.sums.get<float>(count * (taps + 1)), *bias = weights + count * taps;
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t i = 0; i < count; ++i) weights[tap * count + i] = stored[i * taps + tap];
    }
    std::fill_n(bias, count, 0.0f);
    if (convolution.bias) kernels().to_floats(convolution.bias.at(channel), convolution.bias.type, count, bias);
    isa.convolve(weights, bias, int(taps), count, state_of(segment).history + channel, convolution.channels,
                 x.floats(segment.row, channel), x.stride, segment.count);
    for (int64_t row = segment.row; with_silu && row < segment.row + segment.count; ++row) {
      isa.gate({Activation::silu}, x.floats(row, channel), nullptr, count, x.floats(row, channel));
    }
  });
}

// All inputs are columns of the same rows.
void Pass::recur(const StateSpace& mixer, const Rows& queries, const Rows& keys, const Rows& values, const Rows& decays,
                 const Rows& rates, const Rows& results, bool delta_rule) {
  const int64_t blocks = ceil_div(mixer.value_size, kStateColumns), tasks = mixer.heads * blocks;
  parallel_for(std::ssize(segments) * tasks, [&](int64_t task) {
    const Segment& segment = segments[task / tasks];
    const int64_t head = task % tasks / blocks, within = task % blocks * kStateColumns, row = segment.row;
    const int64_t key = head / (mixer.heads / mixer.key_heads) * mixer.key_size,
                  column = head * mixer.value_size + within;
    isa.recur({
        .state = state_of(segment).memory + task % tasks * mixer.key_size * kStateColumns,
        .key_size = mixer.key_size,
        .columns = int(std::min<int64_t>(kStateColumns, mixer.value_size - within)),
        .tokens = segment.count,
        .queries = queries.floats(row, key),
        .keys = keys.floats(row, key),
        .values = values.floats(row, column),
        .decays = decays.floats(row, head),
        .rates = rates.floats(row, head),
        .stride = keys.stride,
        .out = results.floats(row, column),
        .out_stride = results.stride,
        .delta_rule = delta_rule,
    });
  });
}

// The input's parts are | gate before | gate after | values |.
void Pass::mix(const ShortConvolution& mixer) {
  const int64_t channels = mixer.convolution.channels;
  clear_padding(normed, width);
  const Rows inputs = project(mixer.input, normed, buffers.wide);
  const auto multiply_by_part = [&](int part) {
    for_pieces(tokens, channels, [&](int64_t row, int64_t column, int64_t count) {
      float* values = inputs.floats(row, column);
      isa.weigh(values, 1, values + part * channels, 0, count, values);
    });
  };
  multiply_by_part(2);
  convolve(mixer.convolution, inputs, false);
  multiply_by_part(1);
  project(mixer.output, inputs, delta);
}

// The input's parts are | queries | keys | values | gate | rates | steps |.
void Pass::mix(const DeltaNet& mixer) {
  const int64_t key_width = mixer.key_heads * mixer.key_size, value_width = mixer.heads * mixer.value_size;
  clear_padding(normed, width);
  const Rows queries = project(mixer.input, normed, buffers.wide), keys = columns_from(queries, key_width);
  const Rows values = columns_from(keys, key_width), gates = columns_from(values, value_width);
  const Rows rates = columns_from(gates, value_width), decays = columns_from(rates, mixer.heads);
  convolve(mixer.convolution, queries, true);
  const int64_t group = mixer.heads / mixer.key_heads;
  parallel_for(tokens * mixer.key_heads, 2 * mixer.key_size, [&](int64_t index) {
    const int64_t row = index / mixer.key_heads, key_head = index % mixer.key_heads;
    const auto to_length = [&](float* x, float length) {
      isa.weigh(x, length / std::sqrt(isa.sum_squares(x, mixer.key_size) + 1e-6f), nullptr, 0, mixer.key_size, x);
    };
    to_length(queries.floats(row, key_head * mixer.key_size), 1 / std::sqrt(float(mixer.key_size)));
    to_length(keys.floats(row, key_head * mixer.key_size), 1);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      float &rate = *rates.floats(row, head), &decay = *decays.floats(row, head);
      rate = 1 / (1 + std::exp(-rate));
      decay = std::exp(-std::exp(mixer.log_decay[head]) * softplus(decay + mixer.step_bias[head]));
    }
  });
  const Rows mixed = rows_in(buffers.mixed, value_width);
  recur(mixer, queries, keys, values, decays, rates, mixed, true);
  normalise(mixer.norm, mixed, mixed, value_width);
  gate({Activation::silu}, gates, mixed, mixed, tokens, value_width);
  project(mixer.output, mixed, delta);
}

// The input's parts are | gate | values | keys (B) | queries (C) | steps |, and the decays get room after them.
void Pass::mix(const Mamba2& mixer) {
  const int64_t key_width = mixer.key_heads * mixer.key_size, value_width = mixer.heads * mixer.value_size;
  const Rows gates = rows_in(buffers.wide, mixer.input.outputs + mixer.heads),
             values = columns_from(gates, value_width);
  const Rows keys = columns_from(values, value_width), queries = columns_from(keys, key_width);
  const Rows steps = columns_from(queries, key_width), decays = columns_from(steps, mixer.heads);
  clear_padding(normed, width);
  project(mixer.input, normed, gates);
  convolve(mixer.convolution, values, true);
  clear_padding(values, mixer.convolution.channels);
  parallel_for(tokens * mixer.heads, 32, [&](int64_t index) {
    const int64_t row = index / mixer.heads, head = index % mixer.heads;
    float& step_size = *steps.floats(row, head);
    step_size = softplus(step_size + mixer.step_bias[head]);
    *decays.floats(row, head) = std::exp(-std::exp(mixer.log_decay[head]) * step_size);
  });
  const Rows mixed = rows_in(buffers.mixed, value_width);
  recur(mixer, queries, keys, values, decays, steps, mixed, false);
  parallel_for(tokens * mixer.heads, 2 * mixer.value_size, [&](int64_t index) {
    const int64_t row = index / mixer.heads, head = index % mixer.heads, column = head * mixer.value_size;
    float* own = mixed.floats(row, column);
    isa.add_scaled(values.floats(row, column), mixer.skip[head], mixer.value_size, own);
    isa.gate({Activation::silu}, gates.floats(row, column), own, mixer.value_size, own);
  });
  normalise(mixer.norm, mixed, mixed, value_width);
  project(mixer.output, mixed, delta);
}

}  // namespace packweight::engine
