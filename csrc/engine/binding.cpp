// The engine's part of the module. It reads the descriptions of engine/decoder.py, whose tensors Python keeps alive.
#include "../binding.h"

#include "engine/dict_snapshot.h"
#include "engine/sampler.h"
#include "engine/step.h"

namespace packweight::engine {
namespace {

// A Python object, which converts to the C++ form of whatever it is assigned to.
class Field {
 public:
  // `handle` gives the native Matrix of a PackedMatrix.
  Field(nb::handle object, nb::handle handle) : object_(nb::borrow(object)), handle_(handle) {}

  Field operator[](const char* name) const { return {nb::object(object_.attr(name)), handle_}; }
  bool is_none() const { return object_.is_none(); }
  nb::handle object() const { return object_; }

  template <class T>
  T to() const {
    if constexpr (std::is_arithmetic_v<T>) {
      return nb::cast<T>(object_);
    } else {
      T value{};
      if (!is_none()) read(value);
      return value;
    }
  }

 private:
  template <class T>
  void get(T& value, const char* name) const {
    value = (*this)[name].template to<T>();
  }
// Fields have the same names on both sides.
#define PW_GET(field) get(value.field, #field)

  template <class T>
  void read(std::optional<T>& value) const {
    value = to<T>();
  }

  template <class T>
  void read(std::vector<T>& values) const {
    for (nb::handle item : object_) values.push_back(Field(item, handle_).to<T>());
  }

  const void* address() const { return at(nb::cast<Address>(object_.attr("data_ptr")())); }
  Float type() const {
    return named<Float>(object_.attr("dtype").attr("__str__")(), {"torch.float32", "torch.float16", "torch.bfloat16"});
  }

  void read(Vector& value) const { value = {address(), type(), nb::cast<int64_t>(object_.attr("numel")())}; }
  void read(Matrix& value) const { value = nb::cast<Matrix>(handle_(object_)); }
  void read(Pairs& value) const { value = named<Pairs>(object_, {"halves", "adjacent", "adjacent_to_halves"}); }
  void read(Activation& value) const { value = named<Activation>(object_, {"silu", "gelu_tanh", "clamped_swiglu"}); }

  void read(Dense& value) const {
    const auto shape = (*this)["shape"].to<std::vector<int64_t>>();
    const auto strides = Field(object_.attr("stride")(), handle_).to<std::vector<int64_t>>();
    const size_t row = shape.size() - 2;
    value = {address(), type(), shape[row], shape[row + 1], strides[row], strides[row + 1], row ? strides[0] : 0};
  }

  void read(Norm& value) const { PW_GET(weight), PW_GET(size), PW_GET(epsilon), PW_GET(offset), PW_GET(factor); }
  void read(LowRank& value) const { PW_GET(down), PW_GET(up), PW_GET(scale); }
  void read(Linear& value) const { PW_GET(packed), PW_GET(dense), PW_GET(bias), PW_GET(low_rank), PW_GET(outputs); }
  void read(Projection& value) const { PW_GET(layers), PW_GET(order), PW_GET(outputs); }
  void read(Rotation& value) const { PW_GET(table), PW_GET(pairs); }
  void read(Gating& value) const { PW_GET(activation), PW_GET(alpha), PW_GET(limit); }

  void read(Attention& value) const {
    PW_GET(input), PW_GET(output), PW_GET(heads), PW_GET(kv_heads), PW_GET(key_size), PW_GET(value_size);
    PW_GET(q_norm), PW_GET(k_norm), PW_GET(v_norm), PW_GET(sinks), PW_GET(window), PW_GET(rotation), PW_GET(scale);
    PW_GET(softcap), PW_GET(clip), PW_GET(gated), PW_GET(values_are_keys), PW_GET(source);
  }

  void read(LatentAttention& value) const {
    PW_GET(input), PW_GET(query), PW_GET(absorb), PW_GET(expand), PW_GET(output), PW_GET(heads), PW_GET(latent_size);
    PW_GET(plain_size), PW_GET(rotary_size), PW_GET(value_size), PW_GET(q_norm), PW_GET(latent_norm);
    PW_GET(rotation), PW_GET(scale);
  }

  void read(Convolution& value) const { PW_GET(weight), PW_GET(bias), PW_GET(channels), PW_GET(taps); }
  void read(ShortConvolution& value) const { PW_GET(input), PW_GET(output), PW_GET(convolution); }

  void read(StateSpace& value) const {
    PW_GET(input), PW_GET(output), PW_GET(convolution), PW_GET(heads), PW_GET(key_heads), PW_GET(key_size);
    PW_GET(value_size), PW_GET(log_decay), PW_GET(step_bias), PW_GET(norm);
  }

  void read(Mamba2& value) const { read(static_cast<StateSpace&>(value)), PW_GET(skip); }

  void read(decltype(Layer::mixer)& value) const {
    const nb::object kind = object_.type().attr("__name__");
    switch (named<int>(kind, {"Attention", "LatentAttention", "ShortConvolution", "DeltaNet", "Mamba2"})) {
      case 0: value = to<Attention>(); break;
      case 1: value = to<LatentAttention>(); break;
      case 2: value = to<ShortConvolution>(); break;
      case 3: value = to<DeltaNet>(); break;
      default: value = to<Mamba2>();
    }
  }

  void read(FeedForward& value) const { PW_GET(gate_up), PW_GET(down), PW_GET(gating), PW_GET(cutoff); }

  void read(Router& value) const {
    PW_GET(logits), PW_GET(norm), PW_GET(top_k), PW_GET(groups), PW_GET(top_groups), PW_GET(group_best);
    PW_GET(sigmoid), PW_GET(renormalise), PW_GET(bias), PW_GET(expert_scales), PW_GET(scale);
  }

  void read(Experts& value) const {
    PW_GET(router), PW_GET(network), PW_GET(before), PW_GET(after), PW_GET(after_shared), PW_GET(shared_gate);
  }

  void read(LayerInput& value) const { PW_GET(gate), PW_GET(output), PW_GET(gating), PW_GET(norm); }

  void read(AltUp& value) const {
    PW_GET(router_norm), PW_GET(router), PW_GET(prediction), PW_GET(correction), PW_GET(laurel_down);
    PW_GET(laurel_up), PW_GET(laurel_norm), PW_GET(output_scale);
  }

  void read(Layer& value) const {
    PW_GET(mixer), PW_GET(before_mixer), PW_GET(after_mixer), PW_GET(before_feed_forward), PW_GET(after_feed_forward);
    PW_GET(mlp), PW_GET(experts), PW_GET(residual_scale), PW_GET(output_scale), PW_GET(layer_input), PW_GET(altup);
  }

  void read(LayerInputs& value) const { PW_GET(projection), PW_GET(norm), PW_GET(projection_scale), PW_GET(scale); }
  void read(Streams& value) const { PW_GET(spread), PW_GET(gather), PW_GET(active); }

  void read(Decoder& value) const {
    PW_GET(layers), PW_GET(norm), PW_GET(width), PW_GET(embedding_scale), PW_GET(rotary_pairs), PW_GET(layer_inputs);
    PW_GET(streams);
  }

  void read(Embedding& value) const { PW_GET(table), PW_GET(scale); }
  void read(Rotary& value) const { PW_GET(frequencies), PW_GET(scale); }

  void read(Ends& value) const {
    PW_GET(embedding), PW_GET(layer_embedding), PW_GET(rotaries), PW_GET(head), PW_GET(logit_scale), PW_GET(softcap);
  }

  void read(Sampling& value) const {
    PW_GET(temperature), PW_GET(top_k), PW_GET(top_p), PW_GET(min_p), PW_GET(repetition_penalty);
    PW_GET(presence_penalty), PW_GET(frequency_penalty);
  }
#undef PW_GET

  nb::object object_;
  nb::handle handle_;
};

template <class T>
void bind_description(nb::module_& module, const char* name) {
  nb::class_<T>(module, name)
      .def(
          "__init__",
          [](T* self, nb::handle object, nb::handle handle) { new (self) T(Field(object, handle).to<T>()); }, nb::arg(),
          nb::arg().none());
}

void check_interrupt() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

// For each sequence: the addresses of its states and its length, its new tokens, its mask and the length of that.
using Sequences = std::vector<std::array<int64_t, 5>>;

Step step_of(const Sequences& sequences, bool last_only, Address results) {
  Step step{};
  for (const auto& [states, length, count, visible, masked] : sequences) {
    step.sequences.push_back({at<LayerState>(states), *at<int64_t>(length), count, at<uint8_t>(visible), masked});
  }
  step.last_only = last_only, step.results = at<float>(results), step.check_interrupt = check_interrupt;
  return step;
}

void advance(const Sequences& sequences) {
  for (const auto& [states, length, count, visible, masked] : sequences) *at<int64_t>(length) += count;
}

void run_tokens(const Decoder& decoder, const Ends& ends, const Sequences& sequences, std::vector<int64_t> tokens,
                std::vector<int64_t> positions, bool last_only, Address logits) {
  Step step = step_of(sequences, last_only, logits);
  step.ends = &ends, step.tokens = std::move(tokens), step.positions = std::move(positions);
  run(decoder, step);
  advance(sequences);
}

void run_embeddings(const Decoder& decoder, const Sequences& sequences, Address embeddings, Address layer_embeddings,
                    const std::vector<Address>& angles, bool last_only, Address hidden) {
  Step step = step_of(sequences, last_only, hidden);
  step.embeddings = at<float>(embeddings), step.layer_embeddings = at<float>(layer_embeddings);
  for (Address table : angles) step.angles.push_back(at<float>(table));
  run(decoder, step);
  advance(sequences);
}

int64_t sample_token(Address logits, size_t size, const Sampling& sampling, const nb::dict& counts,
                     const std::vector<int64_t>& suppressed, double chance) {
  std::vector<Penalised> seen;
  for (const auto& [token, count] : counts) seen.push_back({nb::cast<int64_t>(token), nb::cast<int64_t>(count)});
  return sample({at<float>(logits), size}, sampling, seen, suppressed, chance);
}

}  // namespace
}  // namespace packweight::engine

void packweight::bind_engine(nb::module_& module) {
  nb::class_<DictSnapshot>(module, "DictSnapshot").def(nb::init<nb::list>()).def("holds", &DictSnapshot::holds);
  engine::bind_description<engine::Decoder>(module, "Decoder");
  engine::bind_description<engine::Ends>(module, "Ends");
  engine::bind_description<engine::Sampling>(module, "Sampling");
  module.def("run_tokens", engine::run_tokens, WithoutGil());
  module.def("run_embeddings", engine::run_embeddings, WithoutGil());
  module.def("sample", engine::sample_token);
}
