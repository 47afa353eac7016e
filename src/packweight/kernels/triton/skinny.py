"""The product with a few tokens, on tensor cores, in one launch.

A program takes one tile of 16 rows, and its warps split the columns. Each thread decodes one span of two rows,
which are just the values that its tensor core expects from it, once the columns are taken in another order. The
activations are read in the same order, so nothing passes through shared memory until the warps add their sums.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.fields import joined
from packweight.kernels.triton.instructions import narrowed, opaque
from packweight.kernels.triton.launch import launch, processors
from packweight.kernels.triton.operands import Operand, Weight
from packweight.kernels.triton.spans import decode_spans, find_rows, span_weights
from packweight.kernels.triton.tables import find_tables

SKINNY_TOKENS = 8


@triton.jit
def _as_operand(values: tensor) -> tensor:
    """From [threads, lines, span] to [warps, 8 * lines, 4 * span], moving nothing.

    A warp's threads form 8 quads. A tensor core takes a line from each quad, and 2 values in turn from its threads.
    Triton would take 4 or 8 if it saw how they were made, differently in each version.
    """
    WARPS: constexpr = values.shape[0] // 32
    LINES: constexpr = values.shape[1]
    SPAN: constexpr = values.shape[2]
    values = opaque(values).reshape(WARPS, 8, 4, LINES, SPAN // 2, 2).permute(0, 3, 1, 4, 2, 5)
    return values.reshape(WARPS, 8 * LINES, 4 * SPAN)


@triton.jit
def _activations(start: tensor, present: tensor, SPAN: constexpr) -> tensor:
    """[threads, 1, span], in loads of 16 bytes so that each thread reads its own."""
    parts: tl.tuple = ()
    for column in tl.static_range(0, SPAN, 8):
        parts += (tl.load(start + column + tl.arange(0, 8)[None, :], present, other=0.0),)
    return joined(parts).permute(0, 2, 1).reshape(start.shape[0], 1, SPAN)


@triton.jit(do_not_specialize=["tokens", "slots", "out_stride", "experts"])
def _skinny(
    out: tensor,
    x: tensor,
    bias: tensor,
    weight: Weight,
    DECODER: constexpr,
    FORM: constexpr,
    tokens: tensor,
    slots: tensor,
    out_stride: tensor,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    ROWS: constexpr,
    WARPS: constexpr,
) -> None:
    DTYPE: constexpr = x.dtype.element_ty
    SPANS: constexpr = 4 * WARPS
    RUN: constexpr = ROWS // 8
    expert, first, stop = find_tokens(tl.program_id(0) % slots, tokens, m_sizes, experts, 8, EXPERTS)
    if first >= stop:
        return
    first_row = tl.program_id(0) // slots * ROWS
    thread = tl.arange(0, 32 * WARPS)
    quad, first_span = thread // 4 % 8, thread // 32 * 4 + thread % 4
    tables = find_tables(weight, expert, FORM)
    cursor = find_rows(weight, expert, first_row + quad[:, None] * RUN + tl.arange(0, RUN)[None, :], FORM)
    x += (first + quad) * weight.spans * FORM.span
    sums = tl.zeros((WARPS, ROWS, 8), tl.float32)
    for start in range(0, weight.spans, SPANS):
        span = start + first_span
        weights = span_weights(decode_spans(weight, tables, cursor, span[:, None], DECODER, FORM), FORM, DTYPE)
        present = (first + quad < stop) & (span < weight.spans)
        inputs = _activations((x + span * FORM.span)[:, None], present[:, None], FORM.span)
        sums = tl.dot(_as_operand(weights), _as_operand(inputs).permute(0, 2, 1), sums)
    line, token = tl.arange(0, ROWS)[:, None], first + tl.arange(0, 8)[None, :]
    row, total = first_row + line % 8 * RUN + line // 8, tl.sum(sums, 0)
    if bias is not None:
        total += tl.load(bias + expert * weight.rows + row, row < weight.rows).to(tl.float32)
    present = (token < stop) & (row < weight.rows)
    tl.store(out + token * out_stride + row, narrowed(total, out.dtype.element_ty), present)


def skinny(out: Tensor, x: Tensor, matrix: Operand, bias: Tensor | None, groups: Groups) -> None:
    """`x` is of a 16-bit type, is aligned to 16 bytes and has the stored columns."""
    tokens, rows = x.shape[0], matrix.weight.rows
    slots = groups.slots(tokens, SKINNY_TOKENS)
    # With 72 registers, all the programs of an MLP's tall weight are on the device at once.
    warps, registers = (4, 72) if slots * rows >= 64 * processors(x.device) else (8, 128)
    sizes = (tokens, slots, out.stride(0), *groups.arguments(), 16, warps)
    options = {"num_warps": warps, "num_stages": 1, "maxnreg": registers if groups.m_sizes is None else 128}
    launch(_skinny, (slots * ceil_div(rows, 16), 1, 1), out, x, bias, *matrix, *sizes, **options)
