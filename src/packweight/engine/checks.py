"""Whether the sizes in a description agree. Executors work on addresses, and rely on these checks alone."""

from typing import Any

import torch
from torch import Tensor

from packweight.engine.decoder import (
    Attention,
    Convolution,
    Decoder,
    Ends,
    Experts,
    FeedForward,
    LatentAttention,
    Layer,
    Linear,
    Mamba2,
    Norm,
    Projection,
    Rotation,
    ShortConvolution,
    StateSpace,
    leaves,
)
from packweight.kernels import COMPUTE_DTYPES


class UnsupportedError(Exception):
    """The engine cannot serve this. The message says why, to someone who asks which path is in use."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def device_of(description: Decoder | Ends) -> torch.device:
    devices = {leaf.device for leaf in leaves(description) if isinstance(leaf, Tensor)}
    require(len(devices) == 1, "the weights are on several devices")
    return devices.pop()


def check_decoder(decoder: Decoder) -> None:
    width = decoder.width
    require(decoder.layers, "the model has no layers")
    _norms(width, decoder.norm)
    input_size = 0
    if inputs := decoder.layer_inputs:
        input_size = inputs.norm.size
        _norms(input_size, inputs.norm)
        _maps(inputs.projection, width, input_size * len(decoder.layers))
    if streams := decoder.streams:
        _agree(len(streams.spread) == len(streams.gather) >= streams.active >= 0, decoder.layer_inputs)
        for projection in (*streams.spread, *streams.gather):
            _maps(projection, width, width)
    for index, layer in enumerate(decoder.layers):
        _mixer(decoder, index)
        _layer(decoder, layer, input_size)


def check_ends(decoder: Decoder, ends: Ends) -> None:
    tables = [(ends.embedding, decoder.width)]
    _agree(bool(ends.layer_embedding) == bool(decoder.layer_inputs), len(ends.rotaries) == len(decoder.rotary_pairs))
    if ends.layer_embedding and decoder.layer_inputs:
        tables.append((ends.layer_embedding, decoder.layer_inputs.projection.outputs))
    for embedding, columns in tables:
        table = embedding.table
        _linear(table, columns, ())
        require(len(table.shapes) == 1 and not table.low_rank, "the embedding is not one plain table")
        _vectors(table.outputs * columns, table.dense)
    for rotary, pairs in zip(ends.rotaries, decoder.rotary_pairs, strict=True):
        _vectors(pairs, rotary.frequencies)
    _agree(0 < _outputs(ends.head, decoder.width) <= ends.embedding.table.outputs)


def _agree(*conditions: Any) -> None:
    require(all(conditions), "the sizes of a layer's weights do not agree")


def _dense(tensor: Tensor) -> None:
    require(type(tensor) is Tensor and tensor.dtype in COMPUTE_DTYPES, "a dense weight is not a plain float tensor")


def _vectors(size: int, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            _dense(tensor)
            _agree(tensor.numel() == size, tensor.is_contiguous())


def _norms(size: int, *norms: Norm | None) -> None:
    for norm in filter(None, norms):
        _agree(norm.size == size > 0)
        _vectors(size, norm.weight)


def _linear(layer: Linear, inputs: int, stack: tuple[int, ...]) -> None:
    _agree(inputs > 0, layer.shapes, *(shape[:-2] == stack and shape[-1] == inputs for shape in layer.shapes))
    _agree(layer.outputs > 0, layer.dense is None or not layer.packed)
    require(not any(matrix.layout.spare_columns for matrix in layer.packed), "a weight is a share of a split one")
    if layer.dense is not None:
        _dense(layer.dense)
    _vectors(layer.outputs * (stack[0] if stack else 1), layer.bias)
    for term in layer.low_rank:
        _dense(term.down)
        _dense(term.up)
        rank = term.up.shape[-1]
        _agree(rank, term.down.shape == (*stack, rank, inputs), term.up.shape == (*stack, layer.outputs, rank))


def _outputs(projection: Projection, inputs: int, stack: tuple[int, ...] = ()) -> int:
    for layer in projection.layers:
        _linear(layer, inputs, stack)
    order, outputs = projection.order, projection.outputs
    _agree(outputs, not order or (len(order) == outputs and min(order) == 0 and max(order) == outputs - 1))
    return outputs


def _maps(projection: Projection, inputs: int, outputs: int, stack: tuple[int, ...] = ()) -> None:
    _agree(_outputs(projection, inputs, stack) == outputs)


def _rotation(decoder: Decoder, rotation: Rotation, size: int) -> None:
    _agree(rotation.table < len(decoder.rotary_pairs))
    _agree(rotation.table < 0 or 0 < 2 * decoder.rotary_pairs[rotation.table] <= size)


def _convolution(convolution: Convolution, channels: int) -> None:
    _agree(convolution.channels == channels, convolution.taps > 1)
    _vectors(channels * convolution.taps, convolution.weight)
    _vectors(channels, convolution.bias)


def _mixer(decoder: Decoder, index: int) -> None:
    mixer, width = decoder.layers[index].mixer, decoder.width
    if isinstance(mixer, Attention):
        _attention(decoder, mixer, index)
    elif isinstance(mixer, LatentAttention):
        _latent_attention(decoder, mixer)
    elif isinstance(mixer, ShortConvolution):
        channels = mixer.convolution.channels
        _convolution(mixer.convolution, channels)
        _maps(mixer.input, width, 3 * channels)
        _maps(mixer.output, channels, width)
    else:
        _state_space(mixer, width)


def _attention(decoder: Decoder, a: Attention, index: int) -> None:
    _agree(a.kv_heads > 0 and a.heads % a.kv_heads == 0, a.key_size > 0, a.window >= 0, a.source < index)
    queries, keys, mixed = a.heads * a.key_size, a.kv_heads * a.key_size, a.heads * a.value_size
    values = 0 if a.values_are_keys else a.kv_heads * a.value_size
    _maps(a.input, decoder.width, queries + (keys + values if a.source < 0 else 0) + a.gated * mixed)
    _maps(a.output, mixed, decoder.width)
    _agree(not a.values_are_keys or a.key_size == a.value_size)
    for norm, whole in ((a.q_norm, queries), (a.k_norm, keys)):
        across_heads = norm and norm.size == whole and a.source < 0 and not a.values_are_keys
        _norms(whole if across_heads else a.key_size, norm)
    _norms(min(a.value_size, a.key_size), a.v_norm)
    _agree(not a.v_norm or a.v_norm.size == a.value_size)
    _vectors(a.heads, a.sinks)
    _rotation(decoder, a.rotation, a.key_size)
    if a.source >= 0:
        source = decoder.layers[a.source].mixer
        sizes = ("kv_heads", "key_size", "value_size", "window")
        _agree(isinstance(source, Attention) and source.source < 0)
        _agree(*(getattr(source, size) == getattr(a, size) for size in sizes))


def _latent_attention(decoder: Decoder, a: LatentAttention) -> None:
    queries = a.heads * (a.plain_size + a.rotary_size)
    first = _outputs(a.input, decoder.width) - a.latent_size - a.rotary_size
    _agree((_outputs(a.query, first) if a.query else first) == queries, a.rotary_size >= 0)
    _norms(first, a.q_norm)
    _norms(a.latent_size, a.latent_norm)
    _maps(a.absorb, a.plain_size, a.latent_size, (a.heads,))
    _maps(a.expand, a.latent_size, a.value_size, (a.heads,))
    _maps(a.output, a.heads * a.value_size, decoder.width)
    _rotation(decoder, a.rotation, a.rotary_size)


def _state_space(mixer: StateSpace, width: int) -> None:
    _agree(mixer.key_heads > 0 and mixer.heads % mixer.key_heads == 0, mixer.key_size > 0, mixer.norm.size > 0)
    values, skip = mixer.heads * mixer.value_size, mixer.skip if isinstance(mixer, Mamba2) else None
    channels = values + 2 * mixer.key_heads * mixer.key_size
    _convolution(mixer.convolution, channels)
    _maps(mixer.input, width, channels + values + mixer.heads * (2 if skip is None else 1))
    _maps(mixer.output, values, width)
    _vectors(mixer.heads, mixer.log_decay, mixer.step_bias, skip)
    _agree(values % mixer.norm.size == 0)
    _vectors(mixer.norm.size if skip is None else values, mixer.norm.weight)


def _feed_forward(network: FeedForward, width: int, stack: tuple[int, ...] = ()) -> None:
    inner, odd = divmod(_outputs(network.gate_up, width, stack), 2)
    _agree(not odd)
    _maps(network.down, inner, width, stack)


def _experts(experts: Experts, width: int) -> None:
    router = experts.router
    count = _outputs(router.logits, width)
    _agree(0 < router.top_groups <= router.groups and count % router.groups == 0)
    size = count // router.groups
    _agree(0 < router.top_k <= size * router.top_groups, 0 < router.group_best <= size)
    _vectors(count, router.bias, router.expert_scales)
    _norms(width, router.norm, experts.before, experts.after, experts.after_shared)
    _feed_forward(experts.network, width, (count,))
    if experts.shared_gate:
        _maps(experts.shared_gate, width, 1)


def _layer(decoder: Decoder, layer: Layer, input_size: int) -> None:
    width = decoder.width
    _norms(width, layer.before_mixer, layer.after_mixer, layer.before_feed_forward, layer.after_feed_forward)
    _vectors(1, layer.output_scale)
    _agree(layer.mlp or (layer.experts and not layer.experts.shared_gate))
    _agree(bool(layer.altup) == bool(decoder.streams), bool(layer.layer_input) == bool(decoder.layer_inputs))
    if layer.mlp:
        _feed_forward(layer.mlp, width)
    if layer.experts:
        _experts(layer.experts, width)
    if own := layer.layer_input:
        _maps(own.gate, width, input_size)
        _maps(own.output, input_size, width)
        _norms(width, own.norm)
    if (altup := layer.altup) and decoder.streams:
        streams, routed = len(decoder.streams.spread) + 1, _outputs(altup.router, width)
        _maps(altup.prediction, routed, streams**2)
        _maps(altup.correction, routed, streams)
        _maps(altup.laurel_up, _outputs(altup.laurel_down, width), width)
        _norms(width, altup.router_norm, altup.laurel_norm)
        _vectors(width, altup.output_scale)
