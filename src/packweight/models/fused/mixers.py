"""Reads the half of a stock layer that mixes tokens."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from packweight import kernels, upstream
from packweight.engine.checks import require
from packweight.engine.decoder import (
    Attention,
    Convolution,
    DeltaNet,
    LatentAttention,
    Linear,
    LowRank,
    Mamba2,
    Mixer,
    Pairs,
    Projection,
    Rotation,
    ShortConvolution,
)
from packweight.formats.matrix import stack_experts
from packweight.models.fused.reader import Reader, child, regrouped
from packweight.tensor.parts import slice_rows


def read_mixer(reader: Reader, layer: nn.Module, index: int, kinds: list[tuple[str, ...]]) -> Mixer:
    """`kinds` are the arguments with which the rotary module gives each table."""
    module = child(layer, "self_attn", "linear_attn", "mamba", "conv")
    require(getattr(module, "layer_idx", None) == index, "its layers are not in their own places")
    if module is not child(layer, "self_attn"):
        read = _delta_net if hasattr(layer, "linear_attn") else _mamba if hasattr(layer, "mamba") else _convolution
        return read(reader, module)
    config, family = reader.config, reader.family
    require(module.is_causal and getattr(config, "is_causal", True), "its attention is not the usual causal kind")
    table = kinds.index((config.layer_types[index],)) if family.rotary_by_layer_type else 0
    pairs: Pairs = family.pairs
    if hasattr(module, "kv_b_proj") and pairs == "halves" and config.rope_interleave:
        pairs = "adjacent_to_halves"
    rotates = kinds and getattr(module, "use_rope", True)
    if family.rotary_only_in_windows and config.sliding_window is not None:
        rotates = module.is_sliding
    rotation = Rotation(table if rotates else -1, pairs)
    if hasattr(module, "kv_b_proj"):
        return _latent_attention(reader, module, rotation)
    return _attention(reader, module, rotation)


def _attention(reader: Reader, module: Any, rotation: Rotation) -> Attention:
    config, family, index = reader.config, reader.family, module.layer_idx
    heads, size, source = config.num_attention_heads, module.head_dim, -1
    slides = family.windows == "by_layer_type" and config.layer_types[index] == "sliding_attention"
    if getattr(module, "is_kv_shared_layer", False):
        kinds, owners = config.layer_types, range(config.num_hidden_layers - config.num_kv_shared_layers)
        source = max((each for each in owners if kinds[each] == kinds[index]), default=index)
    input = reader.projection(module, "q_proj", "k_proj", "v_proj", "qkv_proj")
    if family.gated_attention:
        queries, gates = regrouped((size, size), heads)
        input.order = (*queries, *range(2 * heads * size, input.outputs), *gates)
    # As in transformers, where SDPA does not cap the logits.
    capped = family.caps_attention and upstream.attention_implementation(config) != "sdpa"
    return Attention(
        input=input,
        output=reader.projection(module, "o_proj", "out_proj"),
        heads=heads,
        kv_heads=heads // module.num_key_value_groups,
        key_size=size,
        value_size=size,
        scale=module.scaling,
        rotation=rotation,
        q_norm=reader.optional_norm(module, "q_norm", "q_layernorm"),
        k_norm=reader.optional_norm(module, "k_norm", "k_layernorm"),
        v_norm=reader.optional_norm(module, "v_norm", size=size),
        sinks=reader.vector(module, "sinks"),
        window=(config.sliding_window or 0) if slides or family.windows == "all" else 0,
        softcap=(module.attn_logit_softcapping or 0) if capped else 0,
        clip=(config.clip_qkv or 0) if family.clips else 0,
        gated=family.gated_attention,
        values_are_keys=source < 0 and child(module, "v_proj", "qkv_proj") is None,
        source=source,
    )


def _latent_attention(reader: Reader, module: Any, rotation: Rotation) -> LatentAttention:
    require(hasattr(module, "expand_kv"), "this version of transformers does not cache its latent attention's latents")
    heads, plain_size, value_size = module.num_heads, module.qk_nope_head_dim, module.v_head_dim
    both = reader.linear(module.kv_b_proj)
    require(both.bias is None and both.outputs == heads * (plain_size + value_size), "kv_b_proj is unusual")
    keys, values = _head_rows(both, heads, 0, plain_size), _head_rows(both, heads, plain_size, value_size)
    absorbed = keys.dense.mT if keys.dense is not None else _narrow(_decoded(keys).mT.contiguous())
    absorbed_terms = tuple(LowRank(term.up.mT, term.down.mT, term.scale) for term in keys.low_rank)
    return LatentAttention(
        input=reader.projection(module, "q_proj", "q_a_proj", "kv_a_proj_with_mqa"),
        query=reader.optional_projection(module, "q_b_proj"),
        absorb=Projection((Linear(dense=absorbed, low_rank=absorbed_terms),)),
        expand=Projection((values,)),
        output=reader.projection(module, "o_proj"),
        heads=heads,
        latent_size=module.kv_lora_rank,
        plain_size=plain_size,
        rotary_size=module.qk_rope_head_dim,
        value_size=value_size,
        q_norm=reader.optional_norm(module, "q_a_layernorm"),
        latent_norm=reader.optional_norm(module, "kv_a_layernorm"),
        rotation=rotation,
        scale=module.scaling,
    )


def _head_rows(layer: Linear, heads: int, first: int, count: int) -> Linear:
    """A stack with some of each head's rows."""

    def cut(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (heads, -1))[:, first : first + count]

    terms = tuple(LowRank(term.down.expand(heads, -1, -1), cut(term.up), term.scale) for term in layer.low_rank)
    if layer.dense is not None:
        return Linear(dense=cut(layer.dense), low_rank=terms)
    starts = range(first, layer.outputs, layer.outputs // heads)
    parts = [part for at in starts for part in slice_rows(layer.packed, at, at + count)]
    require(len(parts) == heads and len({part.layout for part in parts}) == 1, "kv_b_proj has several formats")
    return Linear((stack_experts(parts),), low_rank=terms)


def _decoded(layer: Linear) -> Tensor:
    return kernels.dequantize(layer.packed[0], torch.float32)


def _narrow(weight: Tensor) -> Tensor:
    """Blocks run along the other axis, so this matrix cannot stay packed. float16 keeps more bits than they have."""
    return weight.half() if 1e-3 < weight.abs().max() < torch.finfo(torch.float16).max else weight


def _taps(reader: Reader, module: nn.Module) -> Convolution:
    require(type(module) is nn.Conv1d, "a convolution has an adapter")
    return Convolution(reader.vector(module, "weight"), reader.vector(module, "bias"))


def _convolution(reader: Reader, module: Any) -> Mixer:
    input, output = reader.projection(module, "in_proj"), reader.projection(module, "out_proj")
    return ShortConvolution(input=input, output=output, convolution=_taps(reader, module.conv))


def _state_space(reader: Reader, module: Any) -> dict[str, Any]:
    for activation in (module.activation, getattr(module.norm, "activation", "silu")):
        require(activation in ("silu", "swish"), f"the activation is {activation}")
    return {
        "output": reader.projection(module, "out_proj"),
        "convolution": _taps(reader, module.conv1d),
        "log_decay": reader.vector(module, "A_log"),
        "step_bias": reader.vector(module, "dt_bias"),
        "norm": reader.norm(module.norm),
    }


def _delta_net(reader: Reader, module: Any) -> Mixer:
    heads, key_heads, key_size, value_size = (
        module.num_v_heads,
        module.num_k_heads,
        module.head_k_dim,
        module.head_v_dim,
    )
    names = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba")
    input, group = reader.projection(module, *names), heads // key_heads
    if hasattr(module, "in_proj_qkvz"):
        wide = regrouped((key_size, key_size, group * value_size, group * value_size), key_heads)
        input.order = tuple(chain(*wide, *regrouped((group, group), key_heads, sum(map(len, wide)))))
    sizes = {"heads": heads, "key_heads": key_heads, "key_size": key_size, "value_size": value_size}
    return DeltaNet(input=input, **sizes, **_state_space(reader, module))


def _mamba(reader: Reader, module: Any) -> Mixer:
    require(tuple(module.time_step_limit) == (0, math.inf), "its time steps are limited")
    return Mamba2(
        input=reader.projection(module, "in_proj"),
        heads=module.num_heads,
        key_heads=module.n_groups,
        key_size=module.ssm_state_size,
        value_size=module.head_dim,
        skip=reader.vector(module, "D"),
        **_state_space(reader, module),
    )
