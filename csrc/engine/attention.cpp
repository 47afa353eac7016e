// Mixers that keep a row for each token.
#include <cmath>
#include <numeric>

#include "engine/pass.h"

namespace packweight::engine {
namespace {

// A shorter share of the keys is not worth merging.
constexpr int64_t kLeastKeys = 128;

// Up to 16 (token, head) pairs that read the same keys.
struct Task {
  const Segment* segment;
  int kv_head;
  int64_t first_pair, pairs;
};

void store_row(const LayerState& state, bool is_value, int kv_heads, int head, int64_t position, const float* row,
               int size) {
  const int64_t place = head * state.capacity + position - state.start;
  state.scales[is_value * kv_heads * state.capacity + place] =
      kernels().layers.to_cache(row, size, (is_value ? state.values : state.keys) + place * size);
}

}  // namespace

void Pass::rotate(Rotation rotation, int64_t row, float* values) const {
  if (rotation.table < 0) return;
  const auto sizes = decoder.rotary_pairs.begin();
  const int64_t pairs = sizes[rotation.table];
  const float *cos = angles.floats(row, 2 * std::accumulate(sizes, sizes + rotation.table, int64_t{0})),
              *sin = cos + pairs;
  const auto turn = [&](const float* first, const float* second, int64_t from, float* new_first, float* new_second,
                        int64_t to) {
#pragma GCC ivdep
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = first[i * from], b = second[i * from];
      new_first[i * to] = a * cos[i] - b * sin[i];
      new_second[i * to] = b * cos[i] + a * sin[i];
    }
  };
  if (rotation.pairs == Pairs::halves) return turn(values, values + pairs, 1, values, values + pairs, 1);
  if (rotation.pairs == Pairs::adjacent) return turn(values, values + 1, 2, values, values + 1, 2);
  float* copy = Workspace::mine().row.get<float>(2 * pairs);
  std::copy_n(values, 2 * pairs, copy);
  turn(copy, copy + 1, 2, values, values + pairs, 1);
}

void Pass::mix(const Attention& a) {
  const bool has_keys = a.source < 0;
  const int64_t q_width = a.heads * a.key_size, k_width = has_keys * a.kv_heads * a.key_size;
  const int64_t v_width = has_keys * !a.values_are_keys * a.kv_heads * a.value_size,
                mixed_width = a.heads * a.value_size;
  const Rows queries = project(a.input, normed, buffers.wide), keys = columns_from(queries, q_width);
  const Rows values = a.values_are_keys ? keys : columns_from(keys, k_width);
  // A norm across all heads comes first, and one of each head is applied with the rest.
  const auto is_across = [&](const Norm& norm) { return norm.size > a.key_size; };
  if (is_across(a.q_norm)) normalise(a.q_norm, queries, queries, q_width);
  if (is_across(a.k_norm)) normalise(a.k_norm, keys, keys, k_width);
  const auto prepare = [&](const Norm& norm, int head, int size, float* row) {
    if (!is_across(norm)) apply_norm(norm, row, head * size, size, row);
    for (int i = 0; a.clip && i < size; ++i) row[i] = std::clamp(row[i], -a.clip, a.clip);
  };
  const int heads = a.heads + has_keys * a.kv_heads;
  parallel_for(tokens * heads, 2 * a.key_size, [&](int64_t index) {
    const int64_t row = index / heads;
    const int head = index % heads, kv_head = head - a.heads;
    float* own = queries.floats(row, head * a.key_size);
    if (kv_head < 0) return prepare(a.q_norm, head, a.key_size, own), rotate(a.rotation, row, own);
    const Segment& segment = segment_of(row);
    const int64_t position = segment.position + row - segment.row;
    float* value = Workspace::mine().other_row.get<float>(a.value_size);
    std::copy_n(values.floats(row, kv_head * a.value_size), a.value_size, value);
    prepare(a.v_norm, kv_head, a.value_size, value);
    store_row(state_of(segment), true, a.kv_heads, kv_head, position, value, a.value_size);
    prepare(a.k_norm, kv_head, a.key_size, own), rotate(a.rotation, row, own);
    store_row(state_of(segment), false, a.kv_heads, kv_head, position, own, a.key_size);
  });
  const Rows mixed = rows_in(buffers.mixed, mixed_width);
  attend(a, queries, mixed, false);
  if (a.gated) gate({Activation::sigmoid}, columns_from(keys, k_width + v_width), mixed, mixed, tokens, mixed_width);
  project(a.output, mixed, delta);
}

// The cache holds one latent row for all heads. Each query is taken into that space, and each result out of it.
void Pass::mix(const LatentAttention& a) {
  const int64_t key_size = a.latent_size + a.rotary_size, head_size = a.plain_size + a.rotary_size;
  const Rows first_inputs = project(a.input, normed, buffers.wide);
  const int64_t q_width = first_inputs.stride - key_size;
  normalise(a.q_norm, first_inputs, first_inputs, q_width);
  const Rows queries = a.query ? project(a.query, first_inputs, buffers.spare) : first_inputs;
  const Rows absorbed = rows_in(buffers.second_spare, a.heads * key_size);
  for (int head = 0; head < a.heads; ++head) {
    buffers.products.add(a.absorb, head, columns_from(queries, head * head_size),
                         columns_from(absorbed, head * key_size), tokens);
  }
  buffers.products.run();
  parallel_for(tokens * (a.heads + 1), head_size, [&](int64_t index) {
    const int64_t row = index / (a.heads + 1), head = index % (a.heads + 1);
    float* own = head < a.heads ? absorbed.floats(row, head * key_size) : first_inputs.floats(row, q_width);
    if (head < a.heads)
      std::copy_n(queries.floats(row, head * head_size + a.plain_size), a.rotary_size, own + a.latent_size);
    rotate(a.rotation, row, own + a.latent_size);
    if (head < a.heads) return;
    const Segment& segment = segment_of(row);
    apply_norm(a.latent_norm, own, 0, a.latent_size, own);
    store_row(state_of(segment), false, 1, 0, segment.position + row - segment.row, own, key_size);
  });

  Attention shared{};
  shared.heads = a.heads, shared.kv_heads = 1, shared.key_size = key_size, shared.value_size = a.latent_size;
  shared.scale = a.scale, shared.source = -1;
  const Rows latent = rows_in(buffers.mixed, a.heads * a.latent_size),
             mixed = rows_in(buffers.wide, a.heads * a.value_size);
  attend(shared, absorbed, latent, true);
  for (int head = 0; head < a.heads; ++head) {
    buffers.products.add(a.expand, head, columns_from(latent, head * a.latent_size),
                         columns_from(mixed, head * a.value_size), tokens);
  }
  buffers.products.run();
  project(a.output, mixed, delta);
}

void Pass::attend(const Attention& a, const Rows& queries, const Rows& results, bool values_in_keys) {
  const int64_t group = a.heads / a.kv_heads;
  std::vector<Task> tasks;
  int64_t longest = 0;
  for (const Segment& segment : segments) {
    const int64_t pairs = segment.count * group, end = segment.position + segment.count;
    longest = std::max(longest, a.window ? std::min(end, a.window) : end);
    for (int kv_head = 0; kv_head < a.kv_heads; ++kv_head) {
      for (int64_t pair = 0; pair < pairs; pair += kTileRows) {
        tasks.push_back({&segment, kv_head, pair, std::min<int64_t>(kTileRows, pairs - pair)});
      }
    }
  }
  // Where there are too few tasks for the threads, each one's keys are split too.
  const int64_t wanted = thread_count() == 1 ? 1 : ceil_div(4 * thread_count(), std::ssize(tasks));
  const int64_t parts = std::clamp<int64_t>(longest / kLeastKeys, 1, wanted), part_size = a.value_size + 1;
  float* partial = parts > 1 ? buffers.partial.get<float>(tokens * a.heads * parts * part_size) : nullptr;

  parallel_for(std::ssize(tasks) * parts, [&](int64_t index) {
    const auto& [segment, kv_head, first_pair, pairs] = tasks[index / parts];
    const Sequence& sequence = *segment->sequence;
    const LayerState& state = state_of(*segment, a.source);
    const int64_t part = index % parts, place = kv_head * state.capacity;
    Queries q{};
    q.count = int(pairs), q.scale = a.scale, q.softcap = a.softcap;
    q.keys = q.values = {state.keys + place * a.key_size, state.scales + place, a.key_size, a.key_size};
    q.values.size = a.value_size;
    if (!values_in_keys) {
      q.values = {state.values + place * a.value_size, q.keys.scales + a.kv_heads * state.capacity, a.value_size,
                  a.value_size};
    }
    if (sequence.masked > state.start)
      q.visible = sequence.visible + state.start, q.masked = sequence.masked - state.start;
    const int64_t oldest = std::max(state.start, state.reach < 0 ? 0 : sequence.length - state.reach);
    for (int i = 0; i < pairs; ++i) {
      const int64_t token = (first_pair + i) / group, head = kv_head * group + (first_pair + i) % group;
      const int64_t row = segment->row + token, end = segment->position + token + 1;
      const int64_t begin = std::max(oldest, a.window ? end - a.window : 0);
      q.q[i] = queries.floats(row, head * a.key_size);
      q.out[i] = partial ? partial + ((row * a.heads + head) * parts + part) * part_size
                         : results.floats(row, head * a.value_size);
      q.first[i] = int32_t(begin + (end - begin) * part / parts - state.start);
      q.last[i] = int32_t(begin + (end - begin) * (part + 1) / parts - state.start);
      q.sink[i] = a.sinks && part == 0 ? a.sinks[head] : -INFINITY;
    }
    isa.attend(q, Workspace::mine().sums.get<float>(attention_scratch(a.key_size, a.value_size)));
    for (int i = 0; partial && i < pairs; ++i) q.out[i][a.value_size] = q.log_total[i];
  });
  if (!partial) return;

  parallel_for(tokens * a.heads, parts * part_size, [&](int64_t index) {
    const float* own = partial + index * parts * part_size;
    float *result = results.floats(index / a.heads, index % a.heads * a.value_size), peak = -INFINITY, total = 0;
    const auto log_total = [&](int64_t part) { return own[part * part_size + a.value_size]; };
    for (int64_t part = 0; part < parts; ++part) peak = std::max(peak, log_total(part));
    for (int64_t part = 0; part < parts; ++part) total += std::exp(log_total(part) - peak);
    std::fill_n(result, a.value_size, 0.0f);
    for (int64_t part = 0; part < parts; ++part) {
      isa.add_scaled(own + part * part_size, std::exp(log_total(part) - peak) / total, a.value_size, result);
    }
  });
}

}  // namespace packweight::engine
