"""The products that register_gemm.py does not take: transposed, in float32, or with rows that are not whole tiles.

Decoded tiles reach the tensor cores through shared memory. The weight is the left operand, because they want at least
64 of its rows but only a few columns of the right one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.instructions import FULL_PRECISION, narrowed
from packweight.kernels.triton.launch import capability, launch, processors
from packweight.kernels.triton.operands import Form, Operand, WeightArguments
from packweight.kernels.triton.spans import decode_tile, find_rows
from packweight.kernels.triton.split_sums import SplitSums
from packweight.kernels.triton.tables import find_tables

_CROWD = 3  # sums are split until each processor has about this many programs
_WARPS = 4


@triton.jit(do_not_specialize=["tokens", "slots", "steps", "experts"])
def _gemm(
    out: tensor,
    x: tensor,
    bias: tensor,
    weight: WeightArguments,
    DECODER: constexpr,
    FORM: constexpr,
    tokens: tensor,
    inputs: tensor,
    outputs: tensor,
    out_stride: tensor,
    slots: tensor,
    steps: tensor,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    TOKENS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
    TRANSPOSED: constexpr,
    PRECISION: constexpr,
) -> None:
    expert, first, stop = find_tokens(tl.program_id(0) % slots, tokens, m_sizes, experts, TOKENS, EXPERTS)
    if first >= stop:
        return
    tile, split = tl.program_id(0) // slots, tl.program_id(1)
    token = first + tl.arange(0, TOKENS)[None, :]
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    SPANS: constexpr = (OUTPUTS if TRANSPOSED else DEPTH) // FORM.span
    tables = find_tables(weight, expert, FORM)
    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(inputs, DEPTH))):
        depth = step * DEPTH + tl.arange(0, DEPTH)
        right = tl.load(x + token * inputs + depth[:, None], (token < stop) & (depth[:, None] < inputs), other=0.0)
        if TRANSPOSED:
            span = tile * SPANS + tl.arange(0, SPANS)
            rows = find_rows(weight, expert, depth[None, :], FORM)
            left = decode_tile(weight, tables, rows, span, DECODER, FORM, x.dtype.element_ty).T
        else:
            span = step * SPANS + tl.arange(0, SPANS)
            rows = find_rows(weight, expert, output[None, :], FORM)
            left = decode_tile(weight, tables, rows, span, DECODER, FORM, x.dtype.element_ty)
        sums = tl.dot(left, right, sums, input_precision=PRECISION)
    if bias is not None:
        sums += tl.load(bias + expert * outputs + output, output < outputs).to(tl.float32)[:, None]
    target = out + (split * tokens + token) * out_stride + output[:, None]
    tl.store(target, narrowed(sums, out.dtype.element_ty), (token < stop) & (output[:, None] < outputs))


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    stages: int


def _tile(form: Form, x: Tensor, tokens: int, transposed: bool) -> Tile:
    """A few sizes serve every number of tokens. Each has at least one span of one row for each thread."""
    if x.dtype == torch.float32 or not form.whole_tiles or form.is_bulky:
        size = 16 if tokens <= 16 or x.dtype == torch.float32 else 64
        return Tile(size, 2 * form.span, 64, 1) if transposed else Tile(size, 64, 2 * form.span, 1)
    assert transposed
    if tokens <= 16:  # memory bounds these, and copying each field through shared memory would only add barriers
        return Tile(16, 256, 64, 1)
    # Hopper's tensor cores read activations from shared memory. Elsewhere, larger tiles overflow the registers.
    return Tile(128, 64, 128, 2) if capability(x.device) == 90 and tokens > 64 else Tile(64, 128, 64, 2)


def gemm(out: Tensor, x: Tensor, matrix: Operand, bias: Tensor | None, groups: Groups, transposed: bool) -> None:
    (tokens, inputs), outputs = x.shape, out.shape[1]
    tile = _tile(matrix.form, x, ceil_div(tokens, groups.experts), transposed)
    slots, steps = groups.slots(tokens, tile.tokens), ceil_div(inputs, tile.depth)
    programs = slots * ceil_div(outputs, tile.outputs)
    sums = SplitSums(out, bias, steps, _CROWD * processors(x.device) // programs if groups.m_sizes is None else 1)
    launch(
        _gemm,
        (programs, sums.count, 1),
        *(sums.target, x, sums.bias, *matrix),
        *(tokens, inputs, outputs, sums.target.stride(0), slots, sums.steps_each),
        *groups.arguments(),
        *(tile.tokens, tile.outputs, tile.depth, transposed),
        FULL_PRECISION if matrix.form.exact and x.dtype == torch.float32 else None,
        num_warps=_WARPS,
        num_stages=tile.stages,
        # Unless told, the assembler for Blackwell spills to stay within 128 registers.
        **({"maxnreg": 255} if capability(x.device) >= 100 else {}),
    )
    sums.finish()
