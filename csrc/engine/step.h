// One step of a ragged batch: each sequence takes its own number of tokens.
#pragma once

#include "engine/decoder.h"

namespace packweight::engine {

// One layer's state of one sequence, as a row of the table in engine/sequence.py.
struct LayerState {
  // Attention: float16 [kv_heads, capacity, size] twice, and float32 [2, kv_heads, capacity].
  uint16_t *keys, *values;
  float* scales;
  int64_t capacity;
  int64_t start;  // the position of the first row
  int64_t reach;  // how many positions before the step may be seen; negative for all
  // The others: float32 [taps - 1, channels], and [heads, blocks, key_size, kStateColumns].
  float *history, *memory;
};

struct Sequence {
  const LayerState* states;
  int64_t length, count;   // the tokens that it holds, and those that this step adds
  const uint8_t* visible;  // false for padding, among the first `masked` positions
  int64_t masked;
};

// Tokens of all sequences follow each other. With `ends`, the step goes from tokens to logits, and otherwise from
// embeddings to hidden states.
struct Step {
  std::vector<Sequence> sequences;
  const Ends* ends;
  std::vector<int64_t> tokens, positions;
  const float *embeddings, *layer_embeddings;
  std::vector<const float*> angles;  // for each rotary table: [tokens][cosines, then sines]
  bool last_only;                    // there are results only for each sequence's last token
  float* results;
  void (*check_interrupt)();  // throws to abandon a long step
};

void run(const Decoder& decoder, const Step& step);

}  // namespace packweight::engine
