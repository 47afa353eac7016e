"""RMSNorm, alone and fused with the residual sum before it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.decoder import Norm
from packweight.engine.gpu.kernels.values import load, store
from packweight.kernels.triton.launch import launch


class Gain(NamedTuple):
    """A Norm as kernels receive it."""

    weight: Any
    weights: Any
    epsilon: Any
    offset: Any
    factor: Any


def gain_of(norm: Norm | None, other: Tensor) -> Gain | None:
    if norm is None:
        return None
    weight = (other, 0) if norm.weight is None else (norm.weight, norm.weight.numel())
    return Gain(*weight, float(norm.epsilon), float(norm.offset if weight[1] else 1), float(norm.factor))


@triton.jit
def inverse_rms(x: tensor, gain: Gain, SIZE: constexpr) -> tensor:
    """Along the last dimension, which is zero beyond SIZE, and with the norm's factor."""
    return gain.factor * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + gain.epsilon)


@triton.jit
def weighted(x: tensor, gain: Gain, column: tensor) -> tensor:
    return x * (load(gain.weight + column, (column >= 0) & (column < gain.weights)) + gain.offset)


@triton.jit
def _normalised(x: tensor, gain: Gain, column: tensor, SIZE: constexpr) -> tensor:
    if gain is not None:
        x = weighted(x * inverse_rms(x, gain, SIZE), gain, column)
    return x


@triton.jit
def _normalise(
    out: tensor, x: tensor, gain: Gain, out_stride: tensor, x_stride: tensor, WEIGHTS: constexpr, SIZE: constexpr
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    present = column < SIZE
    values = load(x + row * x_stride + first + column, present)
    values = _normalised(values, gain, first % WEIGHTS + column, SIZE)
    store(out + row * out_stride + first + column, values, present)


@triton.jit
def _add_and_normalise(
    out: tensor,
    hidden: tensor,
    delta: tensor,
    after: Gain,
    scale: tensor,
    output_scale: tensor,
    gain: Gain,
    SIZE: constexpr,
) -> None:
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    place, present = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    change = _normalised(load(delta + place, present), after, column, SIZE)
    total = tl.fma(change, scale, load(hidden + place, present))
    if output_scale is not None:
        total *= tl.load(output_scale).to(tl.float32)
    store(hidden + place, total, present)
    store(out + place, _normalised(total, gain, column, SIZE), present)


def _warps(size: int) -> int:
    return min(max(triton.next_power_of_2(size) // 512, 1), 16)


def normalise(out: Tensor, x: Tensor, norm: Norm | None) -> Tensor:
    """Returns `out`, which may be `x`. Without a norm, this copies."""
    size = norm.size if norm else x.shape[1]
    weights = size if norm is None or norm.weight is None else norm.weight.numel()
    sizes = (out.stride(0), x.stride(0), weights, size)
    launch(_normalise, (len(x), x.shape[1] // size, 1), out, x, gain_of(norm, out), *sizes, num_warps=_warps(size))
    return out


def add_and_normalise(
    out: Tensor,
    hidden: Tensor,
    delta: Tensor,
    after: Norm | None,
    scale: float,
    output_scale: Tensor | None,
    norm: Norm | None,
) -> Tensor:
    """hidden = (hidden + after(delta) * scale) * output_scale, and out = norm(hidden). All are contiguous."""
    rows, size = hidden.shape
    operands = (hidden, delta, gain_of(after, out), float(scale), output_scale, gain_of(norm, out), size)
    launch(_add_and_normalise, (rows, 1, 1), out, *operands, num_warps=_warps(size))
    return out
