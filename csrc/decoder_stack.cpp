#include "decoder_stack.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "plan.h"
#include "products.h"
#include "threads.h"

namespace packweight {
namespace {

// A layer takes this many tokens at a time, which bounds the memory for its intermediate values. A decoded panel
// serves 256 tokens, so more gain nothing, except where experts divide the tokens among them.
int64_t pass_tokens(const DecoderLayer& layer) { return layer.experts.down.empty() ? 256 : 512; }

struct Buffers {
  Scratch normed, delta, wide, mixed, norm_weights[2], scores, expert_outputs;
  std::vector<Product> products;
};

int64_t outputs_of(const Projection& projection) {
  int64_t outputs = 0;
  for (const ProjectionPart& part : projection) outputs += part.matrix.row_count;
  return outputs;
}

Rows float_rows(float* data, int64_t stride, const int32_t* picks = nullptr) {
  return {data, Float::f32, stride, picks};
}

// A norm with its weight in float32.
class ReadyNorm {
 public:
  ReadyNorm(const Norm& norm, Scratch& scratch) : norm_(norm), weight_(static_cast<float*>(norm.weight.data)) {
    if (weight_ && norm.weight.type != Float::f32) {
      weight_ = scratch.get<float>(norm.weight.stride);
      kernels().to_floats(norm.weight.data, norm.weight.type, norm.weight.stride, weight_);
    }
  }

  // A weight shorter than `count` serves each head in turn. Without a norm, values are copied.
  void apply(const float* x, int64_t count, float* result) const {
    const int64_t size = norm_.weight.stride;
    if (!weight_ && x != result) std::copy_n(x, count, result);
    for (int64_t i = 0; weight_ && i < count; i += size) {
      kernels().rms_norm(x + i, weight_, norm_.offset, norm_.epsilon, size, result + i);
    }
  }

 private:
  const Norm& norm_;
  float* weight_;
};

void rotate_head(float* head, const float* cos, const float* sin, int64_t pairs, bool adjacent) {
  const auto turn = [&](float* __restrict first, float* __restrict second, int64_t step) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = first[i * step], b = second[i * step];
      first[i * step] = a * cos[i] - b * sin[i];
      second[i * step] = b * cos[i] + a * sin[i];
    }
  };
  adjacent ? turn(head, head + 1, 2) : turn(head, head + pairs, 1);
}

// One layer on tokens [first, first + tokens) of the step's batch * length.
class Pass {
 public:
  Pass(const DecoderLayer& layer, const KeyValueCache& cache, const Step& step, int64_t width, int64_t first,
       Buffers& buffers)
      : layer(layer),
        cache(cache),
        step(step),
        buffers(buffers),
        width(width),
        first(first),
        tokens(std::min(pass_tokens(layer), step.batch * step.length - first)),
        hidden(step.hidden + first * width),
        normed(buffers.normed.get<float>(tokens * width)),
        delta(buffers.delta.get<float>(tokens * width)) {}

  void run() {
    normalise(layer.before_attention);
    attention();
    add_delta(layer.after_attention);
    normalise(layer.before_mlp);
    if (!layer.mlp.down.empty()) mlp();
    if (!layer.experts.down.empty()) experts();
    add_delta(layer.after_mlp);
  }

 private:
  void normalise(const Norm& norm) {
    const ReadyNorm ready(norm, buffers.norm_weights[0]);
    parallel_for(tokens, [&](int64_t token) { ready.apply(hidden + token * width, width, normed + token * width); });
  }

  void add_delta(const Norm& norm) {
    const ReadyNorm ready(norm, buffers.norm_weights[0]);
    parallel_for(tokens, [&, scale = layer.residual_scale](int64_t token) {
      float *change = delta + token * width, *sum = hidden + token * width;
      ready.apply(change, width, change);
      for (int64_t i = 0; i < width; ++i) sum[i] += scale * change[i];
    });
  }

  void queue(const Projection& projection, int64_t expert, const Rows& x, Rows y, int64_t count) {
    for (const ProjectionPart& part : projection) {
      const Rows bias = part.bias.data ? part.bias.from(expert) : Rows{};
      buffers.products.push_back({part.matrix.expert(expert), x, y, count, bias});
      y.data = static_cast<float*>(y.data) + part.matrix.row_count;
    }
  }

  void multiply_queued() {
    multiply(buffers.products, false);
    buffers.products.clear();
  }

  void project(const Projection& projection, const Rows& x, const Rows& y) {
    queue(projection, 0, x, y, tokens);
    multiply_queued();
  }

  int64_t cache_offset(int64_t sequence, int64_t kv_head, int64_t position) const {
    return ((sequence * layer.kv_heads + kv_head) * cache.capacity + position) * layer.head_size;
  }

  void attention() {
    const int64_t size = layer.head_size, q_width = layer.heads * size, kv_width = layer.kv_heads * size;
    const int64_t stride = q_width + 2 * kv_width;
    float *qkv = buffers.wide.get<float>(tokens * stride), *mixed = buffers.mixed.get<float>(tokens * q_width);
    project(layer.qkv, float_rows(normed, width), float_rows(qkv, stride));

    const ReadyNorm q_norm(layer.q_norm, buffers.norm_weights[0]), k_norm(layer.k_norm, buffers.norm_weights[1]);
    parallel_for(tokens, [&](int64_t token) {
      float *q = qkv + token * stride, *k = q + q_width, *v = k + kv_width;
      q_norm.apply(q, q_width, q);
      k_norm.apply(k, kv_width, k);
      for (float* head = q; layer.rotary >= 0 && head < v; head += size) {
        const Rotary& rotary = step.rotaries[layer.rotary];
        const int64_t row = (first + token) * rotary.stride;
        rotate_head(head, rotary.cos + row, rotary.sin + row, rotary.pairs, layer.adjacent_pairs);
      }
      for (int64_t head = 0; head < layer.kv_heads; ++head) {
        const int64_t offset =
            cache_offset((first + token) / step.length, head, cache.held + (first + token) % step.length);
        kernels().from_floats(k + head * size, Float::f16, size, cache.keys + offset);
        kernels().from_floats(v + head * size, Float::f16, size, cache.values + offset);
      }
    });
    attend(float_rows(qkv, stride), float_rows(mixed, q_width));
    project(layer.output, float_rows(mixed, q_width), float_rows(delta, width));
  }

  // A task is up to 16 (token, head) pairs that read the same keys; when there are few, one each.
  void attend(const Rows& queries, const Rows& results) {
    const int64_t group = layer.heads / layer.kv_heads, size = layer.head_size;
    const int64_t first_sequence = first / step.length,
                  sequences = (first + tokens - 1) / step.length + 1 - first_sequence;
    const int64_t most_pairs = std::min(step.length, tokens) * group;
    const int64_t task_pairs =
        most_pairs >= 8 && sequences * layer.kv_heads * most_pairs >= 8 * thread_count() ? kTileRows : 1;
    const int64_t tasks_per_head = ceil_div(most_pairs, task_pairs);
    parallel_for(sequences * layer.kv_heads * tasks_per_head, [&](int64_t task) {
      const int64_t kv_head = task / tasks_per_head % layer.kv_heads,
                    sequence = first_sequence + task / tasks_per_head / layer.kv_heads;
      const int64_t begin = std::max(first, sequence * step.length),
                    end = std::min(first + tokens, (sequence + 1) * step.length);
      const int64_t first_pair = task % tasks_per_head * task_pairs, keys = cache.held + step.length;
      Attention attention{};
      attention.queries = int(std::min(task_pairs, (end - begin) * group - first_pair));
      attention.head_size = layer.head_size;
      attention.keys = cache.keys + cache_offset(sequence, kv_head, 0);
      attention.values = cache.values + cache_offset(sequence, kv_head, 0);
      attention.visible = step.visible ? step.visible + (sequence + 1) * step.visible_length - keys : nullptr;
      attention.scale = layer.scale, attention.softcap = layer.softcap;
      for (int i = 0; i < attention.queries; ++i) {
        const int64_t token = begin + (first_pair + i) / group, head = kv_head * group + (first_pair + i) % group;
        attention.q[i] = static_cast<float*>(queries.at(token - first, head * size));
        attention.out[i] = static_cast<float*>(results.at(token - first, head * size));
        attention.last[i] = int32_t(cache.held + token % step.length + 1);
        attention.first[i] = layer.window ? int32_t(std::max<int64_t>(attention.last[i] - layer.window, 0)) : 0;
        attention.sink[i] = -INFINITY;
        if (layer.sinks.data) kernels().to_floats(layer.sinks.at(0, head), layer.sinks.type, 1, attention.sink + i);
      }
      kernels().attend(attention, Workspace::mine().sums.get<float>(attention_scratch(keys, size)));
    });
  }

  // Leaves each row's result in its first half.
  static void gate(const FeedForward& network, float* rows, int64_t count) {
    const int64_t inner = outputs_of(network.gate_up) / 2;
    parallel_for(count, [&](int64_t index) {
      float *row = rows + 2 * inner * index, *up = row + inner;
      if (network.interleaved) {
        up = Workspace::mine().row.get<float>(inner);
        for (int64_t i = 0; i < inner; ++i) up[i] = row[2 * i + 1], row[i] = row[2 * i];
      }
      kernels().gate(network.activation, network.alpha, network.limit, row, up, inner);
    });
  }

  void mlp() {
    const int64_t stride = outputs_of(layer.mlp.gate_up);
    float* inner = buffers.wide.get<float>(tokens * stride);
    project(layer.mlp.gate_up, float_rows(normed, width), float_rows(inner, stride));
    gate(layer.mlp, inner, tokens);
    project(layer.mlp.down, float_rows(inner, stride), float_rows(delta, width));
  }

  // Fills a token's top_k experts and their weights.
  void route(const float* logits, int64_t count, int32_t* chosen, float* weights) const {
    const int top_k = layer.top_k;
    for (int32_t expert = 0; expert < count; ++expert) {
      int place = std::min<int>(expert, top_k);
      for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
        if (place < top_k) chosen[place] = chosen[place - 1];
      }
      if (place < top_k) chosen[place] = expert;
    }
    const float peak = logits[chosen[0]];
    float total = 0;
    for (int i = 0; i < top_k; ++i) weights[i] = std::exp(logits[chosen[i]] - peak);
    for (int i = 0; i < (layer.renormalise ? top_k : count); ++i)
      total += layer.renormalise ? weights[i] : std::exp(logits[i] - peak);
    for (int i = 0; i < top_k; ++i) weights[i] /= total;
  }

  // A pair is a token and one of its experts. Products see the pairs sorted by expert.
  void experts() {
    const int64_t count = outputs_of(layer.router), top_k = layer.top_k, pairs = tokens * top_k;
    float *logits = buffers.scores.get<float>(tokens * (count + 1) + pairs), *weights = logits + tokens * (count + 1);
    queue(layer.mlp_gate, 0, float_rows(normed, width), float_rows(logits + count, count + 1), tokens);
    project(layer.router, float_rows(normed, width), float_rows(logits, count + 1));
    std::vector<int32_t> chosen(pairs), place_of(pairs), token_at(pairs), starts(count + 2);
    parallel_for(tokens,
                 [&](int64_t t) { route(logits + t * (count + 1), count, &chosen[t * top_k], weights + t * top_k); });
    for (int32_t expert : chosen) ++starts[expert + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t pair = 0; pair < pairs; ++pair)
      token_at[place_of[pair] = starts[chosen[pair] + 1]++] = int32_t(pair / top_k);

    const auto project_each = [&](const Projection& projection, const Rows& x, const Rows& y) {
      for (int64_t expert = 0; expert < count; ++expert) {
        const int64_t start = starts[expert], size = starts[expert + 1] - start;
        if (size) queue(projection, expert, x.from(start), y.from(start), size);
      }
      multiply_queued();
    };
    const int64_t stride = outputs_of(layer.experts.gate_up);
    float *inner = buffers.wide.get<float>(pairs * stride), *outputs = buffers.expert_outputs.get<float>(pairs * width);
    project_each(layer.experts.gate_up, float_rows(normed, width, token_at.data()), float_rows(inner, stride));
    gate(layer.experts, inner, pairs);
    project_each(layer.experts.down, float_rows(inner, stride), float_rows(outputs, width));

    parallel_for(tokens, [&](int64_t token) {
      float* sum = delta + token * width;
      if (layer.mlp.down.empty()) std::fill_n(sum, width, 0.0f);
      if (!layer.mlp_gate.empty()) {
        const float share = 1 / (1 + std::exp(-logits[token * (count + 1) + count]));
        for (int64_t i = 0; i < width; ++i) sum[i] *= share;
      }
      for (int64_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
        const float weight = weights[pair], *output = outputs + place_of[pair] * width;
        for (int64_t i = 0; i < width; ++i) sum[i] += weight * output[i];
      }
    });
  }

  const DecoderLayer& layer;
  const KeyValueCache& cache;
  const Step& step;
  Buffers& buffers;
  const int64_t width, first, tokens;
  float *const hidden, *const normed, *const delta;
};

}  // namespace

void DecoderStack::run(const Step& step) const {
  thread_local Buffers buffers;
  buffers.products.clear();
  const int64_t width = final_norm.weight.stride, tokens = step.batch * step.length;
  for (size_t index = 0; index < layers.size(); ++index) {
    for (int64_t first = 0; first < tokens; first += pass_tokens(layers[index])) {
      if (tokens > kTileRows) step.check_interrupt();
      Pass(layers[index], step.caches[index], step, width, first, buffers).run();
    }
  }
  const ReadyNorm norm(final_norm, buffers.norm_weights[0]);
  parallel_for(tokens,
               [&](int64_t token) { norm.apply(step.hidden + token * width, width, step.hidden + token * width); });
}

}  // namespace packweight
