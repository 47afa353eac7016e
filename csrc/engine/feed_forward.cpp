// The feed-forward part of a layer: one gated network, a mixture of experts, or both.
#include <cmath>
#include <numeric>

#include "engine/pass.h"

namespace packweight::engine {
namespace {

// The places of the `wanted` largest of some values, largest first. NaNs still give distinct places.
void find_largest(const float* values, int count, int wanted, int32_t* places) {
  for (int32_t index = 0; index < count; ++index) {
    int place = std::min(index, wanted);
    for (; place > 0 && values[index] > values[places[place - 1]]; --place) {
      if (place < wanted) places[place] = places[place - 1];
    }
    if (place < wanted) places[place] = index;
  }
}

// Leaves only the experts of the groups whose best few score highest.
void keep_best_groups(const Router& router, int count, float* scores) {
  const int size = count / router.groups;
  std::vector<float> sums(router.groups);
  std::vector<int32_t> best(std::max(router.top_groups, router.group_best));
  for (int group = 0; group < router.groups; ++group) {
    find_largest(scores + group * size, size, router.group_best, best.data());
    for (int i = 0; i < router.group_best; ++i) sums[group] += scores[group * size + best[i]];
  }
  find_largest(sums.data(), router.groups, router.top_groups, best.data());
  for (int group = 0; group < router.groups; ++group) {
    if (!std::count(best.begin(), best.begin() + router.top_groups, group))
      std::fill_n(scores + group * size, size, -INFINITY);
  }
}

// Fills one token's experts and their weights.
void route(const Router& router, float* scores, int32_t* chosen, float* weights) {
  const LayerKernels& isa = kernels().layers;
  const int count = int(router.logits.outputs);
  if (router.sigmoid) {
    isa.gate({Activation::sigmoid}, scores, nullptr, count, scores);
  } else {
    isa.weigh(scores, 1 / isa.exponentials(scores, isa.peak(scores, count), 1, count, scores), nullptr, 0, count,
              scores);
  }
  float* merits = Workspace::mine().sums.get<float>(count);
  std::copy_n(scores, count, merits);
  if (router.bias) isa.add_scaled(floats_of(router.bias, 0, count, Workspace::mine().row), 1, count, merits);
  if (router.top_groups < router.groups) keep_best_groups(router, count, merits);
  find_largest(merits, count, router.top_k, chosen);
  float total = 1e-20f;
  for (int i = 0; i < router.top_k; ++i) total += weights[i] = scores[chosen[i]];
  for (int i = 0; i < router.top_k; ++i) {
    weights[i] *=
        router.scale / (router.renormalise ? total : 1) * (router.expert_scales ? router.expert_scales[chosen[i]] : 1);
  }
}

}  // namespace

// Leaves each row's result in its first half.
void Pass::activate(const FeedForward& network, const Rows& inner, int64_t count) {
  const int64_t size = inner.stride / 2;
  if (network.cutoff) {
    parallel_for(count, size, [&](int64_t row) {
      float* gates = inner.floats(row);
      const float mean = float(std::accumulate(gates, gates + size, 0.0) / size);
      for (int64_t i = 0; i < size; ++i) gates[i] -= mean;
      const float lowest = *network.cutoff * std::sqrt(isa.sum_squares(gates, size) / size);
      for (int64_t i = 0; i < size; ++i) gates[i] = std::max(gates[i] - lowest, 0.0f);
    });
  }
  gate(network.gating, inner, columns_from(inner, size), inner, count, size);
}

void Pass::feed_forward(const FeedForward& network) {
  const Rows inner = project(network.gate_up, normed, buffers.wide);
  activate(network, inner, tokens);
  project(network.down, inner, delta);
}

// A pair is a token and one of its experts. Products see the pairs sorted by expert. With a shared network, `delta`
// has its result.
void Pass::mix_experts(const Experts& experts, bool has_shared) {
  const Router& router = experts.router;
  const int64_t count = router.logits.outputs, top_k = router.top_k, pairs = tokens * top_k;
  const Rows logits = rows_in(buffers.scores, count + 1), shares = columns_from(logits, count);
  const Rows routed = router.norm ? rows_in(buffers.mixed, width) : normed;
  if (router.norm) normalise(router.norm, hidden, routed, width);
  buffers.products.add(experts.shared_gate, 0, normed, shares, tokens);
  project(router.logits, routed, logits);
  if (experts.before) normalise(experts.before, hidden, normed, width);

  std::vector<int32_t> chosen(pairs), place_of(pairs), token_at(pairs), starts(count + 2);
  std::vector<float> weights(pairs);
  parallel_for(tokens, 8 * count,
               [&](int64_t t) { route(router, logits.floats(t), &chosen[t * top_k], &weights[t * top_k]); });
  for (int32_t expert : chosen) ++starts[expert + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t pair = 0; pair < pairs; ++pair)
    token_at[place_of[pair] = starts[chosen[pair] + 1]++] = int32_t(pair / top_k);

  const auto project_each = [&](const Projection& projection, const Rows& x, const Rows& y) {
    for (int64_t expert = 0; expert < count; ++expert) {
      const int64_t start = starts[expert], size = starts[expert + 1] - start;
      if (size) buffers.products.add(projection, expert, x.from(start), y.from(start), size);
    }
    buffers.products.run();
  };
  const Rows inner = rows_in(buffers.wide, experts.network.gate_up.outputs, pairs);
  const Rows outputs = rows_in(buffers.spare, width, pairs);
  project_each(experts.network.gate_up, {normed.data, Float::f32, width, token_at.data()}, inner);
  activate(experts.network, inner, pairs);
  project_each(experts.network.down, inner, outputs);

  const Rows sums = has_shared ? rows_in(buffers.mixed, width) : delta;
  for_pieces(tokens, width, [&](int64_t token, int64_t column, int64_t columns) {
    std::fill_n(sums.floats(token, column), columns, 0.0f);
    for (int64_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
      isa.add_scaled(outputs.floats(place_of[pair], column), weights[pair], columns, sums.floats(token, column));
    }
    if (!experts.shared_gate) return;
    const float share = 1 / (1 + std::exp(-*shares.floats(token)));
    isa.weigh(delta.floats(token, column), share, nullptr, 0, columns, delta.floats(token, column));
  });
  normalise(experts.after, sums, sums, width);
  if (!has_shared) return;
  normalise(experts.after_shared, delta, delta, width);
  add(sums, 1, delta, width);
}

}  // namespace packweight::engine
