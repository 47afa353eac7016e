// The fused step's half of the module. It reads the descriptions in kernels/decoder_stack.py.
#include "binding.h"
#include "decoder_stack.h"
#include "dict_snapshot.h"

namespace packweight {
namespace {

template <class T>
T field(nb::handle owner, const char* name) {
  return nb::cast<T>(owner.attr(name));
}

Rows read_vector(nb::handle vector) {
  if (vector.is_none()) return {};
  return {at(field<Address>(vector, "address")), Float(field<int>(vector, "type")), field<int64_t>(vector, "size")};
}

Projection read_projection(nb::handle parts) {
  Projection projection;
  for (nb::handle part : parts) projection.push_back({field<Matrix>(part, "matrix"), read_vector(part.attr("bias"))});
  return projection;
}

Norm read_norm(nb::handle norm) {
  if (norm.is_none()) return {};
  return {read_vector(norm.attr("weight")), field<float>(norm, "offset"), field<float>(norm, "epsilon")};
}

DecoderLayer read_layer(nb::handle layer) {
  const auto norm = [&](const char* name) { return read_norm(layer.attr(name)); };
  const auto feed_forward = [&](const char* name) {
    const nb::object found = layer.attr(name);
    if (found.is_none()) return FeedForward{};
    return FeedForward{read_projection(found.attr("gate_up")),
                       read_projection(found.attr("down")),
                       named<Activation>(found.attr("activation"), {"silu", "gelu_tanh", "clamped_swiglu"}),
                       field<float>(found, "alpha"),
                       field<float>(found, "limit"),
                       field<bool>(found, "interleaved")};
  };
  return {
      .before_attention = norm("before_attention"),
      .q_norm = norm("q_norm"),
      .k_norm = norm("k_norm"),
      .after_attention = norm("after_attention"),
      .before_mlp = norm("before_mlp"),
      .after_mlp = norm("after_mlp"),
      .qkv = read_projection(layer.attr("qkv")),
      .output = read_projection(layer.attr("output")),
      .sinks = read_vector(layer.attr("sinks")),
      .heads = field<int>(layer, "heads"),
      .kv_heads = field<int>(layer, "kv_heads"),
      .head_size = field<int>(layer, "head_size"),
      .window = field<int64_t>(layer, "window"),
      .rotary = field<int>(layer, "rotary"),
      .adjacent_pairs = field<bool>(layer, "adjacent_pairs"),
      .scale = field<float>(layer, "scale"),
      .softcap = field<float>(layer, "softcap"),
      .residual_scale = field<float>(layer, "residual_scale"),
      .mlp = feed_forward("mlp"),
      .experts = feed_forward("experts"),
      .router = read_projection(layer.attr("router")),
      .mlp_gate = read_projection(layer.attr("mlp_gate")),
      .top_k = field<int>(layer, "top_k"),
      .renormalise = field<bool>(layer, "renormalise"),
  };
}

void check_interrupt() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

}  // namespace

void bind_decoder_stack(nb::module_& module) {
  nb::class_<DictSnapshot>(module, "DictSnapshot").def(nb::init<nb::list>()).def("holds", &DictSnapshot::holds);
  using Numbers = std::vector<std::array<int64_t, 4>>;
  nb::class_<DecoderStack>(module, "DecoderStack")
      .def("__init__",
           [](DecoderStack* self, nb::handle layers, nb::handle norm) {
             std::vector<DecoderLayer> read;
             for (nb::handle layer : layers) read.push_back(read_layer(layer));
             new (self) DecoderStack{std::move(read), read_norm(norm)};
           })
      .def(
          "run",
          [](const DecoderStack& stack, Address hidden, int64_t batch, int64_t length, const Numbers& caches,
             const Numbers& rotaries, Address visible, int64_t visible_length) {
            Step step{at<float>(hidden), batch, length, {}, {}, at<uint8_t>(visible), visible_length, check_interrupt};
            for (const auto& [keys, values, capacity, held] : caches) {
              step.caches.push_back({at<uint16_t>(keys), at<uint16_t>(values), capacity, held});
            }
            for (const auto& [cos, sin, stride, pairs] : rotaries)
              step.rotaries.push_back({at<float>(cos), at<float>(sin), stride, pairs});
            stack.run(step);
          },
          WithoutGil());
}

}  // namespace packweight
