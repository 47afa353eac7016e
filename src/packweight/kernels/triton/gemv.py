"""The product with one token at a time, on the ordinary cores.

A program takes one tile of 16 rows, and its threads split the columns. Each thread reads the same span of four rows
with 16-byte loads, and converts its activations once for all four.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.kernels.triton.decoders.floats import unpack_floats
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.fields import single
from packweight.kernels.triton.instructions import byte_of, fetch, narrowed
from packweight.kernels.triton.launch import launch, processors
from packweight.kernels.triton.operands import Operand, WeightArguments
from packweight.kernels.triton.spans import TILE_ROWS, decode_spans, find_rows, span_values
from packweight.kernels.triton.tables import find_tables

# The bits of a small integer n, read as a float32, are the subnormal n * 2^-149, which GPUs multiply at full speed.
# So a code needs no conversion. Activations are raised by 2^_LIFT to keep the sums normal, which holds for
# magnitudes from 2^-65 to 2^40.
_LIFT = constexpr(88)


@triton.jit
def _activations(x: tensor, span: tensor, SPAN: constexpr) -> tl.tuple:
    DTYPE: constexpr = x.dtype.element_ty
    start = tl.broadcast_to(x + span[:, None] * SPAN, span.shape[0], TILE_ROWS)
    source: tl.tuple = ()
    for column in tl.static_range(0, SPAN, 128 // DTYPE.primitive_bitwidth):
        source += fetch(start + column, 4)
    return unpack_floats(source, DTYPE)


@triton.jit
def _dot(values: tl.tuple, x: tl.tuple, START: constexpr, STOP: constexpr) -> tensor:
    total = values[START] * x[START]
    for i in tl.static_range(START + 1, STOP):
        total = tl.fma(values[i], x[i], total)
    return total


@triton.jit
def _code_dot(codes: tl.tuple, zero: tensor, x: tl.tuple, START: constexpr, STOP: constexpr) -> tl.tuple:
    """The sums of `(code - zero) * x` and of x."""
    total, x_sum = tl.zeros_like(x[0]), tl.zeros_like(x[0])
    for i in tl.static_range(START, STOP):
        total = tl.fma(single(byte_of(codes[i // 4], i % 4)), x[i] * 2.0**_LIFT, total)
        x_sum += x[i]
    return tl.fma(total, 2.0 ** (149 - _LIFT), -zero * x_sum), x_sum


@triton.jit
def _scaled_once(decoded: tl.tuple, x: tl.tuple, SPAN: constexpr) -> tensor:
    """The product of a span and x, with scales and offsets applied to sums and not to each weight."""
    codes, zeros, scales, offsets, header = decoded
    GROUPS: constexpr = max(len(scales), len(header), 1)
    total = tl.zeros_like(x[0])
    for group in tl.static_range(GROUPS):
        if len(codes) == SPAN:
            part = _dot(codes, x, group * SPAN // GROUPS, (group + 1) * SPAN // GROUPS)
        else:
            zero = zeros[group * len(zeros) // GROUPS]
            part, x_sum = _code_dot(codes, zero, x, group * SPAN // GROUPS, (group + 1) * SPAN // GROUPS)
        if len(scales) > 0:
            part *= scales[group * len(scales) // GROUPS]
        if len(offsets) > 0:
            part = tl.fma(offsets[group * len(offsets) // GROUPS], x_sum, part)
        if len(header) > 0:
            part *= header[group * len(header) // GROUPS]
        total = part if group == 0 else total + part
    return total


@triton.jit(do_not_specialize=["tokens", "out_stride", "experts"])
def _gemv(
    out: tensor,
    x: tensor,
    bias: tensor,
    weight: WeightArguments,
    DECODER: constexpr,
    FORM: constexpr,
    tokens: tensor,
    out_stride: tensor,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    SPANS: constexpr,
) -> None:
    expert, token, _ = find_tokens(tl.program_id(0) % tokens, tokens, m_sizes, experts, 1, EXPERTS)
    first_row = tl.program_id(0) // tokens * TILE_ROWS
    row = first_row + tl.arange(0, TILE_ROWS)
    tables, cursor = find_tables(weight, expert, FORM), find_rows(weight, expert, row[None, :], FORM)
    x += token * weight.spans * FORM.span
    sums = tl.zeros((SPANS, TILE_ROWS), tl.float32)
    for start in range(0, weight.spans, SPANS):
        span = start + tl.arange(0, SPANS)
        decoded = decode_spans(weight, tables, cursor, span[:, None], DECODER, FORM)
        inputs = _activations(x, tl.minimum(span, weight.spans - 1), FORM.span)
        if FORM.exact:
            part = _dot(span_values(decoded, FORM), inputs, 0, FORM.span)
        else:
            part = _scaled_once(decoded, inputs, FORM.span)
        sums += tl.where(span[:, None] < weight.spans, part, 0.0)
    total = tl.sum(sums, 0)
    if bias is not None:
        total += tl.load(bias + expert * weight.rows + row, row < weight.rows).to(tl.float32)
    tl.store(out + token * out_stride + row, narrowed(total, out.dtype.element_ty), row < weight.rows)


def gemv(out: Tensor, x: Tensor, matrix: Operand, bias: Tensor | None, groups: Groups) -> None:
    """`x` is aligned to 16 bytes and has the stored columns."""
    weight, _, form = matrix
    programs = len(x) * ceil_div(weight.rows, TILE_ROWS.value)
    # Rows to a thread: fewer where a span alone fills many registers, or where loads are narrow anyway.
    rows = 4 if form.whole_tiles and not form.is_bulky else 1
    threads = 128 if weight.rows >= 64 * processors(x.device) or groups.experts > 1 else 256
    spans = threads * rows // TILE_ROWS.value
    if weight.spans <= spans // 2:
        threads, spans = threads // 2, spans // 2
    sizes = (len(x), out.stride(0), *groups.arguments(), spans)
    launch(_gemv, (programs, 1, 1), out, x, bias, *matrix, *sizes, num_warps=threads // 32)
