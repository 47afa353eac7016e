"""The product with many tokens, and its transpose, on tensor cores.

The weight is the left operand, because tensor cores want at least 64 of its rows but only a few columns of the right
one. Where there are too few tiles of outputs to fill the device, the depth is split, and a second kernel adds the
parts in a fixed order.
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
from packweight.kernels.triton.operands import Form, Operand, Weight
from packweight.kernels.triton.spans import decode_tile, find_rows
from packweight.kernels.triton.tables import find_tables

_FEWEST_STEPS = 4
_SUM_BLOCK = 512
_WARPS = 4


@triton.jit
def _transpose_rows(tile: tensor, RUN: constexpr) -> tensor:
    """The first row of each run of RUN rows, then the second of each, and so on.

    A thread decodes one such run. In this order, which costs no instruction, neighbouring threads write neighbouring
    rows of shared memory, and so different banks.
    """
    return tile.reshape(tile.shape[0] // RUN, RUN, tile.shape[1]).permute(1, 0, 2).reshape(tile.shape)


@triton.jit(do_not_specialize=["tokens", "slots", "steps", "experts"])
def _gemm(
    out: tensor,
    x: tensor,
    bias: tensor,
    weight: Weight,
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
    RUN: constexpr,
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
            left = _transpose_rows(decode_tile(weight, tables, rows, span, DECODER, FORM, x.dtype.element_ty), RUN)
        sums = tl.dot(left, right, sums, input_precision=PRECISION)
    if not TRANSPOSED:
        sums = _transpose_rows(sums, OUTPUTS // RUN)
    if bias is not None:
        sums += tl.load(bias + expert * outputs + output, output < outputs).to(tl.float32)[:, None]
    target = out + (split * tokens + token) * out_stride + output[:, None]
    tl.store(target, narrowed(sums, out.dtype.element_ty), (token < stop) & (output[:, None] < outputs))


@triton.jit(do_not_specialize=["splits"])
def _add_parts(
    out: tensor, parts: tensor, bias: tensor, outputs: tensor, out_stride: tensor, splits: tensor, BLOCK: constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + (split * tl.num_programs(0) + token) * outputs + output, output < outputs)
    if bias is not None:
        total += tl.load(bias + output, output < outputs).to(tl.float32)
    tl.store(out + token * out_stride + output, narrowed(total, out.dtype.element_ty), output < outputs)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    stages: int
    crowd: int = 3  # sums are split until each processor has about this many programs


def _tile(form: Form, x: Tensor, tokens: int, transposed: bool) -> Tile:
    """Three sizes serve every number of tokens. Each has at least one span of one row for each thread."""
    if x.dtype == torch.float32 or not form.whole_tiles or form.is_bulky:
        size = 16 if tokens <= 16 or x.dtype == torch.float32 else 64
        return Tile(size, 2 * form.span, 64, 1) if transposed else Tile(size, 64, 2 * form.span, 1)
    if tokens <= 16:  # memory bounds these, and copying each field through shared memory would only add barriers
        return Tile(16, 256, 64, 1) if transposed else Tile(16, 64, 256, 1, crowd=4)
    # Hopper's tensor cores read activations from shared memory. Elsewhere, larger tiles overflow the registers.
    is_hopper = capability(x.device) == 90
    if transposed:
        return Tile(128, 64, 128, 2) if is_hopper and tokens > 64 else Tile(64, 128, 64, 2)
    if not is_hopper:
        return Tile(64, 64, 128, 2)
    return Tile(64, 64, 256, 1) if tokens <= 64 else Tile(128, 64, 128, 3, crowd=2)


def gemm(out: Tensor, x: Tensor, matrix: Operand, bias: Tensor | None, groups: Groups, transposed: bool) -> None:
    (tokens, inputs), outputs = x.shape, out.shape[1]
    tile = _tile(matrix.form, x, ceil_div(tokens, groups.experts), transposed)
    slots, steps = groups.slots(tokens, tile.tokens), ceil_div(inputs, tile.depth)
    programs = slots * ceil_div(outputs, tile.outputs)
    room = tile.crowd * processors(x.device) // programs if groups.m_sizes is None else 1
    steps_each = ceil_div(steps, max(1, min(room, steps // _FEWEST_STEPS)))
    splits = ceil_div(steps, steps_each)
    target = out if splits == 1 else x.new_empty(splits * tokens, outputs, dtype=torch.float32)
    launch(
        _gemm,
        (programs, splits, 1),
        target,
        x,
        bias if splits == 1 else None,
        *matrix,
        *(tokens, inputs, outputs, target.stride(0), slots, steps_each),
        *groups.arguments(),
        tile.tokens,
        tile.outputs,
        tile.depth,
        min(4, max(1, tile.outputs * tile.depth // matrix.form.span // (32 * _WARPS))),
        transposed,
        FULL_PRECISION if matrix.form.exact and x.dtype == torch.float32 else None,
        num_warps=_WARPS,
        num_stages=tile.stages,
    )
    if splits > 1:
        grid = (tokens, ceil_div(outputs, _SUM_BLOCK), 1)
        launch(_add_parts, grid, out, target, bias, outputs, out.stride(0), splits, _SUM_BLOCK)
