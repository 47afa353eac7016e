"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.decoder import Gating
from packweight.engine.gpu.kernels.values import load, store
from packweight.formats.layout import ceil_div
from packweight.kernels.triton.launch import launch

_BLOCK = constexpr(1024)


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def clamped(x: tensor, limit: tensor) -> tensor:
    """NaN stays."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def _gate(
    out: tensor,
    gates: tensor,
    ups: tensor,
    columns: tensor,
    gate_stride: tensor,
    up_stride: tensor,
    alpha: tensor,
    limit: tensor,
    ACTIVATION: constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    present = column < columns
    gate, up = load(gates + row * gate_stride + column, present), load(ups + row * up_stride + column, present)
    if ACTIVATION == "silu":
        logit = gate
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        logit = 1.59576912 * gate * (1 + 0.044715 * gate * gate)
    else:
        gate, up = tl.where(gate > limit, limit, gate), clamped(up, limit) + 1
        logit = alpha * gate
    store(out + row * columns + column, gate * sigmoid(logit) * up, present)


def gate(out: Tensor, gates: Tensor, ups: Tensor, gating: Gating) -> Tensor:
    """Returns `out`, which is contiguous."""
    rows, columns = out.shape
    sizes = (columns, gates.stride(0), ups.stride(0))
    settings = (float(gating.alpha), float(gating.limit), gating.activation)
    launch(_gate, (rows, ceil_div(columns, _BLOCK.value), 1), out, gates, ups, *sizes, *settings)
    return out
