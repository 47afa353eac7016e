"""Reads a stock decoder's modules into the description that the C++ stack runs."""

from typing import Any

import torch
from torch import Tensor, nn

from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.kernels.decoder_stack import DecoderStack, FeedForward, Layer, Norm, Part, projection, require, vector
from packweight.models.fused.families import FAMILIES
from packweight.models.parameters import FLOAT_FORMATS
from packweight.tensor import PackedTensor
from packweight.tensor.parts import joined_shape

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
}


def describe(decoder: Any) -> DecoderStack:
    """Raises UnsupportedError unless every module and parameter is one that the stack knows how to stand in for."""
    stock = (type(decoder).__module__, "transformers.activations")
    for name, module in [*decoder.layers.named_modules(prefix="layers"), ("norm", decoder.norm)]:
        kind = type(module)
        known = kind.__module__ in stock or kind in (nn.Linear, nn.ModuleList, nn.SiLU, nn.Dropout)
        require(known, f"{name} is a {kind.__module__}.{kind.__name__}")
        require("forward" not in vars(module), f"{name} has had its forward method replaced")
        require(not module.training, "the model is in training mode")
    require(len(decoder.layers) == decoder.config.num_hidden_layers, "the config has another number of layers")
    reader = _Reader(decoder.config)
    layers = [reader.layer(layer, index) for index, layer in enumerate(decoder.layers)]
    require(layers, "the model has no layers")
    for name, parameter in decoder.layers.named_parameters(prefix="layers"):
        require(id(parameter) in reader.used, f"it has no use for {name}")
    require(reader.found_packed, "no layer is packed")
    return DecoderStack(layers, reader.norm(decoder.norm))


def rotary_kinds(config: Any) -> list[tuple[str, ...]]:
    """The rotary module's further arguments, for each table that a step needs."""
    by_type = FAMILIES[config.model_type].rotary_by_layer_type
    return [(kind,) for kind in sorted(set(config.layer_types))] if by_type else [()]


class _Reader:
    def __init__(self, config: Any) -> None:
        self.config, self.family = config, FAMILIES[config.model_type]
        self.used: set[int] = set()
        self.found_packed = False
        require(not getattr(config, "clip_qkv", None), "the model clips its queries, keys and values")

    def take(self, module: nn.Module, name: str) -> Any:
        parameter = getattr(module, name, None)
        self.used.add(id(parameter))
        return parameter

    def norm(self, module: Any) -> Norm:
        require(type(module).__name__.endswith("RMSNorm"), f"{type(module).__name__} is no RMSNorm")
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(vector(self.take(module, "weight")), self.family.norm_offset, epsilon)

    def optional_norm(self, owner: nn.Module, name: str | None) -> Norm | None:
        return self.norm(getattr(owner, name)) if name and hasattr(owner, name) else None

    def parts(self, module: nn.Module, name: str = "weight", bias: str = "bias") -> list[Part]:
        weight, transposed = self.take(module, name), getattr(module, "is_transposed", False)
        require(isinstance(weight, Tensor), f"{type(module).__name__} has no {name}")
        if not isinstance(weight, PackedTensor):
            require(not transposed, "a dense weight is stored transposed")
            return projection([_dense_matrix(weight)], self.take(module, bias))
        shape = weight.mT.shape if weight.transposed else weight.shape
        require(
            weight.transposed == transposed and joined_shape(weight.parts) == shape, "a weight's blocks cross its rows"
        )
        self.found_packed = True
        return projection(weight.parts, self.take(module, bias))

    def joined(self, owner: nn.Module, *names: str) -> list[Part]:
        """The linear layers of these names that the owner has."""
        return [part for name in names if hasattr(owner, name) for part in self.parts(getattr(owner, name))]

    def activation(self, module: nn.Module) -> str:
        name = type(getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)).__name__
        require(name in _ACTIVATIONS, f"the activation is {name}")
        return _ACTIVATIONS[name]

    def mlp(self, module: nn.Module) -> FeedForward:
        gate_up = self.joined(module, "gate_proj", "up_proj", "gate_up_proj")
        return FeedForward(gate_up, self.joined(module, "down_proj"), self.activation(module))

    def experts(self, module: Any) -> FeedForward:
        gate_up, down = (self.parts(module, name, f"{name}_bias") for name in ("gate_up_proj", "down_proj"))
        if self.family.clamped_swiglu:
            return FeedForward(gate_up, down, "clamped_swiglu", module.alpha, module.limit, interleaved=True)
        return FeedForward(gate_up, down, self.activation(module))

    def feed_forward(self, block: Any) -> dict[str, Any]:
        if not hasattr(block, "experts"):
            return {"mlp": self.mlp(block)}
        router = block.router if hasattr(block, "router") else block.gate
        return {
            "experts": self.experts(block.experts),
            "router": self.parts(router),
            "top_k": router.top_k,
            "renormalise": bool(getattr(router, "norm_topk_prob", True)),
            "mlp": self.mlp(block.shared_expert) if hasattr(block, "shared_expert") else None,
            "mlp_gate": self.joined(block, "shared_expert_gate"),
        }

    def layer(self, module: Any, index: int) -> Layer:
        config, family, attention = self.config, self.family, module.self_attn
        causal = attention.is_causal and getattr(config, "is_causal", True)
        require(causal and attention.layer_idx == index, "its attention is not the usual causal kind")
        kind = config.layer_types[index] if getattr(config, "layer_types", None) else None
        slides = kind == "sliding_attention" if kind else family.slides
        rotary = rotary_kinds(config).index((kind,)) if kind and family.rotary_by_layer_type else 0
        # As in transformers, where only eager attention caps the logits.
        capped = config._attn_implementation == "eager" and config.model_type == "gemma2"
        sinks = self.take(attention, "sinks")
        norms = [self.optional_norm(module, name) for name in family.norms]
        return Layer(
            before_attention=norms[0],
            after_attention=norms[1],
            before_mlp=norms[2],
            after_mlp=norms[3],
            q_norm=self.optional_norm(attention, "q_norm"),
            k_norm=self.optional_norm(attention, "k_norm"),
            qkv=self.joined(attention, "q_proj", "k_proj", "v_proj", "qkv_proj"),
            output=self.joined(attention, "o_proj"),
            sinks=None if sinks is None else vector(sinks),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=attention.head_dim,
            window=(config.sliding_window or 0) if slides else 0,
            rotary=rotary if getattr(attention, "use_rope", True) else -1,
            adjacent_pairs=family.adjacent_pairs,
            scale=attention.scaling,
            softcap=(attention.attn_logit_softcapping or 0) if capped else 0,
            residual_scale=getattr(module, "residual_multiplier", 1),
            **self.feed_forward(module.mlp if hasattr(module, "mlp") else module.block_sparse_moe),
        )


def _dense_matrix(weight: Tensor) -> PackedMatrix:
    """A router or a skipped layer, as rows of floats in the weight's own memory."""
    vector(weight)
    layout = Layout(FLOAT_FORMATS[weight.dtype], FLOAT_FORMATS[weight.dtype], weight.shape[-1])
    require(layout.stored_columns == layout.columns, "a dense weight's rows are no multiple of 32")
    return PackedMatrix(layout, weight.detach().view(torch.uint8))
