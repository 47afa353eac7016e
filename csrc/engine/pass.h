// Some hundred tokens of a step on their way through all layers, which bounds the memory for intermediate values.
#pragma once

#include "engine/step.h"
#include "plan.h"
#include "products.h"
#include "threads.h"

namespace packweight::engine {

// The rows of a pass that belong to one sequence.
struct Segment {
  const Sequence* sequence;
  int64_t row, count;
  int64_t position;  // of its first row

  bool is_padding(int64_t index) const {
    return position + index < sequence->masked && !sequence->visible[position + index];
  }
  bool ends_step() const { return position + count == sequence->length + sequence->count; }
};

// Products that run together.
class Products {
 public:
  void add(const Projection& projection, int64_t expert, const Rows& x, const Rows& y, int64_t tokens);
  void run();
  void clear();

 private:
  struct Term {
    DenseProduct down, up;
    size_t turn;  // terms that add to the same outputs take turns
  };
  struct Reordering {
    const Projection* projection;
    Rows y;
    int64_t tokens;
  };

  std::vector<Product> packed_;
  std::vector<DenseProduct> dense_;
  std::vector<Term> terms_;
  std::vector<Reordering> reorderings_;
  Scratch inner_;
};

// What a thread keeps from step to step.
struct Buffers {
  Scratch hidden, normed, delta, wide, mixed, spare, second_spare, scores, partial;
  Scratch angles, layer_inputs, streams, predictions, laurel;
  Products products;
};

// The norm of x, for `count` values from `column` on. A weight that is shorter than the row serves each head in turn.
void apply_norm(const Norm& norm, const float* x, int64_t column, int64_t count, float* result);
// `count` values from `first` on, which are converted into `scratch` unless they are float32.
const float* floats_of(const Vector& vector, int64_t first, int64_t count, Scratch& scratch);

class Pass {
 public:
  // `first` is the pass's first token among those of the step.
  Pass(const Decoder& decoder, const Step& step, std::vector<Segment> segments, int64_t first, Buffers& buffers);

  // Returns the number of results that it wrote.
  int64_t run(float* results);

 private:
  // pass.cpp
  Rows rows_in(Scratch& scratch, int64_t columns, int64_t count = -1) const;
  void project(const Projection& projection, const Rows& x, const Rows& y);
  Rows project(const Projection& projection, const Rows& x, Scratch& scratch);
  void normalise(const Norm& norm, const Rows& x, const Rows& y, int64_t columns);
  void add(const Rows& x, float factor, const Rows& sums, int64_t columns);
  void scale(const Rows& x, float factor, int64_t columns);
  void gate(Gating gating, const Rows& gates, const Rows& ups, const Rows& results, int64_t count, int64_t columns);

  // step.cpp
  void embed();
  void look_up(const Embedding& embedding, const Rows& result);
  void find_angles();
  void run_layer(const Layer& layer);
  void add_layer_input(const LayerInput& input, const Rows& x);
  void keep_last_tokens();
  void write_results(float* results);

  // attention.cpp and recurrent.cpp: from `normed` to `delta`
  void mix(const Attention& attention);
  void mix(const LatentAttention& attention);
  void mix(const ShortConvolution& mixer);
  void mix(const DeltaNet& mixer);
  void mix(const Mamba2& mixer);
  void rotate(Rotation rotation, int64_t row, float* values) const;
  void attend(const Attention& attention, const Rows& queries, const Rows& results, bool values_in_keys);
  void clear_padding(const Rows& x, int64_t columns);
  void convolve(const Convolution& convolution, const Rows& x, bool with_silu);
  void recur(const StateSpace& mixer, const Rows& queries, const Rows& keys, const Rows& values, const Rows& decays,
             const Rows& rates, const Rows& results, bool delta_rule);

  // feed_forward.cpp: from `normed` to `delta`
  void feed_forward(const FeedForward& network);
  void mix_experts(const Experts& experts, bool has_shared);
  void activate(const FeedForward& network, const Rows& inner, int64_t count);

  // altup.cpp
  void spread_streams();
  void predict_streams(const AltUp& altup);
  void start_laurel(const AltUp& altup);
  void correct_streams(const Layer& layer);
  void gather_streams();
  Rows coefficients(const AltUp& altup, const Projection& projection, const Rows& x);

  const Segment& segment_of(int64_t row) const;
  const LayerState& state_of(const Segment& segment, int64_t layer = -1) const {
    return segment.sequence->states[layer < 0 ? layer_index : layer];
  }

  const Decoder& decoder;
  const Step& step;
  const LayerKernels& isa;
  Buffers& buffers;
  std::vector<Segment> segments;
  const int64_t width, first;
  int64_t tokens, layer_index = 0;
  Rows hidden, normed, delta;
  Rows angles{}, layer_inputs{}, streams{}, predictions{}, laurel{};
};

// The same rows, from a column on.
inline Rows columns_from(const Rows& rows, int64_t column) {
  return {static_cast<float*>(rows.data) + column, Float::f32, rows.stride, rows.picks};
}

}  // namespace packweight::engine
