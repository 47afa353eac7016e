// A step from its inputs, through the layers, to its results.
#include <cmath>
#include <numeric>

#include "engine/pass.h"

namespace packweight::engine {
namespace {

bool has_state(const Layer& layer) {
  const auto* attention = std::get_if<Attention>(&layer.mixer);
  return !attention || attention->source < 0;
}

}  // namespace

Pass::Pass(const Decoder& decoder, const Step& step, std::vector<Segment> given, int64_t first, Buffers& buffers)
    : decoder(decoder),
      step(step),
      isa(kernels().layers),
      buffers(buffers),
      segments(std::move(given)),
      width(decoder.width),
      first(first),
      tokens(segments.back().row + segments.back().count),
      hidden(rows_in(buffers.hidden, width)),
      normed(rows_in(buffers.normed, width)),
      delta(rows_in(buffers.delta, width)) {}

int64_t Pass::run(float* results) {
  embed();
  find_angles();
  if (decoder.streams) spread_streams();
  // Only a sequence that takes several tokens has a checkpoint to go back to.
  const bool is_long = std::ranges::all_of(step.sequences, [](const Sequence& each) { return each.count > 1; });
  for (; tokens && layer_index < std::ssize(decoder.layers); ++layer_index) {
    if (is_long) step.check_interrupt();
    run_layer(decoder.layers[layer_index]);
  }
  if (tokens) write_results(results);
  return tokens;
}

void Pass::look_up(const Embedding& embedding, const Rows& result) {
  const Linear& table = embedding.table;
  // Gemma 3n's table for the layers ends before its tokens for images and sound, which take its first row.
  std::vector<int64_t> ids(&step.tokens[first], &step.tokens[first] + tokens);
  std::ranges::replace_if(ids, [&](int64_t id) { return id < 0 || id >= table.outputs; }, 0);
  if (!table.packed.empty()) gather_rows(table.packed[0], ids, result);
  for (int64_t row = 0; table.packed.empty() && row < tokens; ++row) {
    kernels().to_floats(table.dense.at(ids[row]), table.dense.type, result.stride, result.floats(row));
  }
  scale(result, embedding.scale, result.stride);
}

void Pass::embed() {
  const auto given = [&](const float* values, int64_t columns) {
    return Rows{const_cast<float*>(values) + first * columns, Float::f32, columns};
  };
  step.ends ? look_up(step.ends->embedding, hidden) : normalise({}, given(step.embeddings, width), hidden, width);
  scale(hidden, decoder.embedding_scale, width);
  if (!decoder.layer_inputs) return;

  const LayerInputs& inputs = *decoder.layer_inputs;
  const int64_t columns = inputs.projection.outputs;
  layer_inputs = project(inputs.projection, hidden, buffers.layer_inputs);
  scale(layer_inputs, inputs.projection_scale, columns);
  normalise(inputs.norm, layer_inputs, layer_inputs, columns);
  const Rows looked_up = step.ends ? rows_in(buffers.wide, columns) : given(step.layer_embeddings, columns);
  if (step.ends) look_up(*step.ends->layer_embedding, looked_up);
  add(looked_up, 1, layer_inputs, columns);
  scale(layer_inputs, inputs.scale, columns);
}

// A row has the cosines and then the sines of each table in turn.
void Pass::find_angles() {
  const std::vector<int64_t>& pairs = decoder.rotary_pairs;
  angles = rows_in(buffers.angles, 2 * std::accumulate(pairs.begin(), pairs.end(), int64_t{0}));
  parallel_for(tokens, 8 * angles.stride, [&](int64_t row) {
    float* out = angles.floats(row);
    for (size_t table = 0; table < pairs.size(); out += 2 * pairs[table++]) {
      const int64_t count = pairs[table];
      if (!step.ends) std::copy_n(step.angles[table] + (first + row) * 2 * count, 2 * count, out);
      for (int64_t i = 0; step.ends && i < count; ++i) {
        const Rotary& rotary = step.ends->rotaries[table];
        const float angle = float(step.positions[first + row]) * rotary.frequencies[i];
        out[i] = std::cos(angle) * rotary.scale, out[count + i] = std::sin(angle) * rotary.scale;
      }
    }
  });
}

void Pass::run_layer(const Layer& layer) {
  if (layer.altup) predict_streams(*layer.altup);
  normalise(layer.before_mixer, hidden, normed, width);
  if (layer.altup) start_laurel(*layer.altup);
  std::visit([&](const auto& mixer) { mix(mixer); }, layer.mixer);
  normalise(layer.after_mixer, delta, delta, width);
  add(delta, layer.residual_scale, hidden, width);
  if (layer.altup) add(laurel, 1, hidden, width), scale(hidden, std::sqrt(0.5f), width);

  if (step.last_only && std::none_of(&layer + 1, decoder.layers.data() + decoder.layers.size(), has_state)) {
    keep_last_tokens();
    if (!tokens) return;
  }

  normalise(layer.before_feed_forward, hidden, normed, width);
  if (layer.mlp) feed_forward(*layer.mlp);
  if (layer.experts) mix_experts(*layer.experts, layer.mlp.has_value());
  normalise(layer.after_feed_forward, delta, delta, width);
  add(delta, layer.residual_scale, hidden, width);

  if (layer.altup) return correct_streams(layer);
  if (layer.layer_input) add_layer_input(*layer.layer_input, hidden), add(delta, 1, hidden, width);
  if (layer.output_scale) scale(hidden, layer.output_scale[0], width);
}

// Leaves in `delta` what this layer's own embedding of the tokens adds.
void Pass::add_layer_input(const LayerInput& input, const Rows& x) {
  const Rows gates = project(input.gate, x, buffers.wide);
  gate(input.gating, gates, columns_from(layer_inputs, layer_index * gates.stride), gates, tokens, gates.stride);
  project(input.output, gates, delta);
  normalise(input.norm, delta, delta, width);
}

// Once no later layer has a state to update, the other tokens have no more effect.
void Pass::keep_last_tokens() {
  std::erase_if(segments, [](const Segment& segment) { return !segment.ends_step(); });
  tokens = 0;
  for (Segment& segment : segments) {
    const int64_t last = segment.row + segment.count - 1;
    for (const Rows& rows : {hidden, angles, layer_inputs, predictions}) {
      if (rows.data && last != tokens) std::copy_n(rows.floats(last), rows.stride, rows.floats(tokens));
    }
    segment = {segment.sequence, tokens++, 1, segment.position + segment.count - 1};
  }
}

void Pass::write_results(float* results) {
  if (decoder.streams) gather_streams();
  normalise(decoder.norm, hidden, step.ends ? normed : Rows{results, Float::f32, width}, width);
  if (!step.ends) return;
  const Ends& ends = *step.ends;
  const Rows logits{results, Float::f32, ends.head.outputs};
  project(ends.head, normed, logits);
  scale(logits, ends.logit_scale, logits.stride);
  if (!ends.softcap) return;
  for_pieces(tokens, logits.stride, [&](int64_t row, int64_t column, int64_t count) {
    isa.soft_cap(logits.floats(row, column), ends.softcap, count);
  });
}

void run(const Decoder& decoder, const Step& step) {
  // A decoded panel serves 256 tokens, so more gain nothing, except where experts divide the tokens among them.
  const bool has_experts =
      std::ranges::any_of(decoder.layers, [](const Layer& each) { return each.experts.has_value(); });
  const int64_t most = has_experts ? 512 : 256, columns = step.ends ? step.ends->head.outputs : decoder.width;
  with_threads([&] {
    thread_local Buffers buffers;
    buffers.products.clear();
    std::vector<Segment> segments;
    int64_t first = 0, rows = 0, results = 0;
    const auto flush = [&] {
      results += Pass(decoder, step, std::exchange(segments, {}), first, buffers).run(step.results + results * columns);
      first += std::exchange(rows, 0);
    };
    for (const Sequence& sequence : step.sequences) {
      for (int64_t done = 0; done < sequence.count;) {
        const int64_t count = std::min(sequence.count - done, most - rows);
        segments.push_back({&sequence, rows, count, sequence.length + done});
        done += count, rows += count;
        if (rows == most) flush();
      }
    }
    if (rows) flush();
  });
}

}  // namespace packweight::engine
