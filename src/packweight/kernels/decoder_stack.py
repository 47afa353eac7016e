"""All decoder layers of a Llama-like model in one C++ call: their description, and the checks of its sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.matrix import PackedMatrix
from packweight.kernels import cpu

# The gated activation takes whole vectors of the widest instruction set.
_MULTIPLE = 16


class UnsupportedError(Exception):
    """The fused step cannot serve this. The message says why, to someone who asks which path is in use."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


class Vector(NamedTuple):
    """Dense values, read where they lie so that a write to the tensor takes effect."""

    address: int
    type: int
    size: int


def vector(tensor: Tensor) -> Vector:
    usable = tensor.is_cpu and tensor.dtype in cpu.TYPE_NUMBERS and tensor.is_contiguous()
    require(usable and type(tensor.data) is Tensor, "a norm or bias is not a plain float tensor on the CPU")
    return Vector(tensor.data_ptr(), cpu.TYPE_NUMBERS[tensor.dtype], tensor.shape[-1])


class Part(NamedTuple):
    matrix: Any
    bias: Vector | None
    shape: tuple[int, ...]


def projection(matrices: Sequence[PackedMatrix], bias: Tensor | None) -> list[Part]:
    """Matrices that take the same input. Joining two such lists puts their outputs side by side."""
    require(all(matrix.rows.is_cpu for matrix in matrices), "the weights are not on the CPU")
    require(not any(matrix.layout.spare_columns for matrix in matrices), "a weight is a share of a split one")
    whole = None if bias is None else vector(bias)
    outputs = sum(matrix.shape[-2] for matrix in matrices)
    require(bias is None or bias.shape == (*matrices[0].shape[:-2], outputs), "a bias does not fit its weight")
    parts, done = [], 0
    for matrix in matrices:
        own = whole._replace(address=whole.address + done * bias.itemsize) if whole and bias is not None else None
        parts.append(Part(cpu.handle(matrix), own, matrix.shape))
        done += matrix.shape[-2]
    return parts


@dataclass
class Norm:
    """x / rms(x) * (weight + offset). A weight of one head's size serves each head in turn."""

    weight: Vector
    offset: float
    epsilon: float


@dataclass
class FeedForward:
    gate_up: list[Part]
    down: list[Part]
    activation: str  # silu, gelu_tanh, or gpt-oss's clamped_swiglu with its alpha and limit
    alpha: float = 0
    limit: float = 0
    interleaved: bool = False  # gate and up alternate, rather than each taking a half


@dataclass(kw_only=True)
class Layer:
    before_attention: Norm | None
    q_norm: Norm | None
    k_norm: Norm | None
    after_attention: Norm | None
    before_mlp: Norm | None
    after_mlp: Norm | None
    qkv: list[Part]
    output: list[Part]
    sinks: Vector | None
    heads: int
    kv_heads: int
    head_size: int
    window: int  # 0 sees everything before
    rotary: int  # which of a step's rotary tables, or -1
    adjacent_pairs: bool  # RoPE turns neighbours, rather than values half a head apart
    scale: float
    softcap: float  # 0 for none
    residual_scale: float
    mlp: FeedForward | None = None
    experts: FeedForward | None = None
    router: list[Part] = field(default_factory=list)
    mlp_gate: list[Part] = field(default_factory=list)  # the logit of the share of `mlp` beside the experts
    top_k: int = 0
    renormalise: bool = True  # the chosen experts' weights add up to 1


class Cache(NamedTuple):
    """float16 [2, batch, kv_heads, capacity, head_size] for keys and values, with `held` positions filled."""

    buffer: Tensor
    held: int


class DecoderStack:
    """Holds addresses only. Whoever runs it keeps the weights alive."""

    def __init__(self, layers: Sequence[Layer], final_norm: Norm) -> None:
        self.layers, self.width = layers, final_norm.weight.size
        for layer in layers:
            _check_layer(layer, self.width)
        self._rotaries = max(layer.rotary for layer in layers) + 1
        self._smallest_head = min(layer.head_size for layer in layers)
        self._native = cpu.native.DecoderStack(layers, final_norm)

    def run(
        self,
        embeddings: Tensor,
        caches: Sequence[Cache],
        rotaries: Sequence[tuple[Tensor, Tensor]],
        visible: Tensor | None,
    ) -> Tensor:
        """The final hidden states. `rotaries` are cosines and sines [batch or 1, length, pairs], and `visible` is a
        padding mask that ends with this step's positions. New keys and values go after those that the caches hold."""
        batch, length, width = embeddings.shape
        hidden = embeddings.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        fits = hidden.is_cpu and width == self.width and len(rotaries) >= self._rotaries
        mask = None if visible is None else visible.to("cpu", torch.bool).contiguous()
        mask_length = 0 if mask is None else mask.shape[1]
        cache_numbers = []
        for layer, (buffer, held) in zip(self.layers, caches, strict=True):
            capacity, address = buffer.shape[3], buffer.data_ptr()
            fits &= buffer.shape == (2, batch, layer.kv_heads, capacity, layer.head_size) and held + length <= capacity
            fits &= buffer.dtype == torch.float16 and buffer.is_cpu and buffer.is_contiguous()
            fits &= mask is None or held + length <= mask_length
            cache_numbers.append((address, address + buffer.nbytes // 2, capacity, held))
        tables = [[part.float().expand(batch, length, -1).contiguous() for part in pair] for pair in rotaries]
        fits &= all(
            cos.is_cpu and cos.shape == sin.shape and 2 * cos.shape[2] <= self._smallest_head for cos, sin in tables
        )
        if not fits or (mask is not None and len(mask) != batch):
            raise PackweightError("the inputs, the mask and the cache do not fit this model or each other")
        table_numbers = [(cos.data_ptr(), sin.data_ptr(), cos.shape[2], cos.shape[2]) for cos, sin in tables]
        mask_address = 0 if mask is None else mask.data_ptr()
        self._native.run(hidden.data_ptr(), batch, length, cache_numbers, table_numbers, mask_address, mask_length)
        return hidden


def _outputs(parts: list[Part], inputs: int, experts: tuple[int, ...] = ()) -> int:
    require(
        all(part.shape[:-2] == experts and part.shape[-1] == inputs for part in parts), "a weight's shape is unusual"
    )
    return sum(part.shape[-2] for part in parts)


def _check_layer(layer: Layer, width: int) -> None:
    size = layer.head_size
    q_width, kv_width = layer.heads * size, layer.kv_heads * size
    experts = _outputs(layer.router, width)
    norms = [
        (norm, [width]) for norm in (layer.before_attention, layer.after_attention, layer.before_mlp, layer.after_mlp)
    ]
    norms += [(layer.q_norm, [size, q_width]), (layer.k_norm, [size, kv_width])]
    checks = [
        layer.kv_heads > 0 and layer.heads > 0 and layer.heads % layer.kv_heads == 0 and layer.window >= 0,
        _outputs(layer.qkv, width) == q_width + 2 * kv_width and _outputs(layer.output, q_width) == width,
        layer.sinks is None or layer.sinks.size == layer.heads,
        all(norm is None or norm.weight.size in sizes for norm, sizes in norms),
        0 < layer.top_k <= experts if layer.experts else layer.mlp is not None,
        _outputs(layer.mlp_gate, width) <= 1,
    ]
    for network, stacked in ((layer.mlp, ()), (layer.experts, (experts,))):
        if network:
            both = _outputs(network.gate_up, width, stacked)
            require(both % (2 * _MULTIPLE) == 0, f"the feed-forward size is no multiple of {_MULTIPLE}")
            checks.append(_outputs(network.down, both // 2, stacked) == width)
    require(all(checks), "the sizes of a layer's weights do not agree")
