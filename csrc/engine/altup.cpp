// Gemma 3n's residual: several streams, of which a layer computes one, and predicts and then corrects the others.
// A row of `streams` or `predictions` holds all of a token's streams.
#include <cmath>

#include "engine/pass.h"

namespace packweight::engine {
namespace {

void match_magnitude(const float* model, int64_t count, float* x) {
  const LayerKernels& isa = kernels().layers;
  const float wanted = isa.sum_squares(model, count) / count,
              found = std::max(isa.sum_squares(x, count) / count, 1e-5f);
  isa.weigh(x, std::sqrt(wanted / found), nullptr, 0, count, x);
}

}  // namespace

void Pass::spread_streams() {
  const std::vector<Projection>& spread = decoder.streams->spread;
  streams = rows_in(buffers.streams, (std::ssize(spread) + 1) * width);
  predictions = rows_in(buffers.predictions, streams.stride);
  laurel = rows_in(buffers.laurel, width);
  normalise({}, hidden, streams, width);
  for (int64_t i = 0; i < std::ssize(spread); ++i) {
    const Rows stream = columns_from(streams, (i + 1) * width);
    project(spread[i], hidden, stream);
    parallel_for(tokens, width, [&](int64_t row) { match_magnitude(hidden.floats(row), width, stream.floats(row)); });
  }
}

void Pass::gather_streams() {
  const std::vector<Projection>& gather = decoder.streams->gather;
  normalise({}, streams, hidden, width);
  for (int64_t i = 0; i < std::ssize(gather); ++i) {
    project(gather[i], columns_from(streams, (i + 1) * width), delta);
    parallel_for(tokens, width, [&](int64_t row) { match_magnitude(streams.floats(row), width, delta.floats(row)); });
    add(delta, 1, hidden, width);
  }
  scale(hidden, 1.0f / (gather.size() + 1), width);
}

Rows Pass::coefficients(const AltUp& altup, const Projection& projection, const Rows& x) {
  normalise(altup.router_norm, x, normed, width);
  const Rows routed = project(altup.router, normed, buffers.mixed);
  for (float& value : std::span(routed.floats(0), tokens * routed.stride)) value = std::tanh(value);
  return project(projection, routed, buffers.scores);
}

void Pass::predict_streams(const AltUp& altup) {
  const int64_t count = streams.stride / width, active = decoder.streams->active * width;
  const Rows weights = coefficients(altup, altup.prediction, columns_from(streams, active));
  parallel_for(tokens * count, count * width, [&](int64_t index) {
    const int64_t row = index / count, own = index % count;
    float* prediction = predictions.floats(row, own * width);
    std::copy_n(streams.floats(row, own * width), width, prediction);
    for (int64_t other = 0; other < count; ++other) {
      isa.add_scaled(streams.floats(row, other * width), *weights.floats(row, own * count + other), width, prediction);
    }
  });
  normalise({}, columns_from(predictions, active), hidden, width);
}

// A low-rank branch beside the mixer.
void Pass::start_laurel(const AltUp& altup) {
  project(altup.laurel_up, project(altup.laurel_down, normed, buffers.wide), laurel);
  normalise(altup.laurel_norm, laurel, laurel, width);
  add(normed, 1, laurel, width);
}

void Pass::correct_streams(const Layer& layer) {
  const int64_t count = streams.stride / width, active = decoder.streams->active * width;
  const Rows weights = coefficients(*layer.altup, layer.altup->correction, hidden);
  add(columns_from(predictions, active), -1, hidden, width);
  parallel_for(tokens * count, width, [&](int64_t index) {
    const int64_t row = index / count, own = index % count;
    std::copy_n(predictions.floats(row, own * width), width, streams.floats(row, own * width));
    isa.add_scaled(hidden.floats(row), *weights.floats(row, own) + 1, width, streams.floats(row, own * width));
  });
  for_pieces(tokens, width, [&](int64_t row, int64_t column, int64_t columns) {
    const float* scales = floats_of(layer.altup->output_scale, column, columns, Workspace::mine().row);
    isa.weigh(streams.floats(row, active + column), 1, scales, 0, columns, normed.floats(row, column));
  });
  add_layer_input(*layer.layer_input, normed);
  for (int64_t own = 1; own < count; ++own) add(delta, 1, columns_from(streams, own * width), width);
}

}  // namespace packweight::engine
