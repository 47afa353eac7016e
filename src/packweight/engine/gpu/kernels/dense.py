"""Products with dense weights of any dtype and strides, several in a launch: routers, adapters, unpacked layers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.gpu.kernels.values import load, store
from packweight.formats.layout import ceil_div
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.instructions import opaque
from packweight.kernels.triton.launch import launch


class Term(NamedTuple):
    """Maps the columns of x from `first_input` on to those of the result from `first_output` on."""

    weight: Any  # [outputs, inputs], or a stack
    bias: Any
    biases: Any  # of one expert
    scale: Any
    first_input: Any
    first_output: Any
    outputs: Any
    inputs: Any
    expert_stride: Any
    output_stride: Any
    input_stride: Any

    @classmethod
    def of(
        cls, weight: Tensor, first_output: int, first_input: int = 0, bias: Tensor | None = None, scale: float = 1
    ) -> "Term":
        biases, strides = (weight, 0) if bias is None else (bias, weight.shape[-2]), (0, *weight.stride())[-3:]
        return cls(weight, *biases, float(scale), first_input, first_output, *weight.shape[-2:], *strides)


@triton.jit
def _multiply(
    out: tensor,
    x: tensor,
    term: Term,
    expert: tensor,
    real: tensor,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
    ADD: constexpr,
) -> None:
    """`out` and `x` point at the rows of some tokens, [1, tokens]."""
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    present = output < term.outputs
    rows = term.weight + expert * term.expert_stride + output.to(tl.int64) * term.output_stride
    sums = tl.zeros((OUTPUTS, x.shape[1]), tl.float32)
    for start in range(0, term.inputs, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        left = tl.load(rows + depth[None, :] * term.input_stride, present & (depth[None, :] < term.inputs), other=0.0)
        right = tl.load(x + term.first_input + depth[:, None], real & (depth[:, None] < term.inputs), other=0.0)
        if left.dtype != right.dtype:
            left, right = left.to(tl.float32), right.to(tl.float32)
        # Otherwise Triton 3.6 lets wgmma run on while the next round loads into its registers.
        sums = opaque(tl.dot(left, right, sums))
    sums = sums * term.scale + load(term.bias + expert * term.biases + output, output < term.biases)
    if ADD:
        sums += load(out + term.first_output + output, present & real)
    store(out + term.first_output + output, sums, present & real)


@triton.jit(do_not_specialize=["tokens", "experts"])
def _dense(
    out: tensor,
    x: tensor,
    terms: tl.tuple,
    tokens: tensor,
    out_stride: tensor,
    x_stride: tensor,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    TOKENS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
    ADD: constexpr,
) -> None:
    expert, first, stop = find_tokens(tl.program_id(0), tokens, m_sizes, experts, TOKENS, EXPERTS)
    token = (first + tl.arange(0, TOKENS)[None, :]).to(tl.int64)
    results, inputs = out + token * out_stride, x + token * x_stride
    for i in tl.static_range(len(terms)):
        if (tl.program_id(2) == i) & (first < stop) & (tl.program_id(1) * OUTPUTS < terms[i].outputs):
            _multiply(results, inputs, terms[i], expert.to(tl.int64), token < stop, OUTPUTS, DEPTH, ADD)


def multiply(out: Tensor, x: Tensor, terms: list[Term], m_sizes: Tensor | None, add: bool = False) -> None:
    """No two terms have an output in common."""
    groups, outputs, inputs = Groups(m_sizes), max(term.outputs for term in terms), max(term.inputs for term in terms)
    tokens = 16 if len(x) <= 16 * groups.experts else 64
    # Few outputs are cut finely, since they fill no device anyway.
    tile = 64 if outputs >= 8192 or (tokens == 64 and outputs >= 64) else 16
    is_wide = torch.float32 in (x.dtype, *(term.weight.dtype for term in terms))
    depth = min(8192 // max(tokens, tile) // (1 + is_wide), max(triton.next_power_of_2(inputs), 16))
    launch(
        _dense,
        (groups.slots(len(x), tokens), ceil_div(outputs, tile), len(terms)),
        *(out, x, tuple(terms), len(x), out.stride(0), x.stride(0), *groups.arguments(), tokens, tile, depth, add),
    )
