"""The products of a few tokens with several matrices, on tensor cores, in one launch.

A program takes 16 or 32 rows of one matrix, and its warps split the columns. Each thread decodes one span of two or
four rows, which stay in its registers (see fragments.py). The warps add their sums at the end, in a fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.fields import Cursor, Tables, joined
from packweight.kernels.triton.fragments import PIECE, as_operand, pieces
from packweight.kernels.triton.instructions import keep_loads_in_order, narrowed, opaque
from packweight.kernels.triton.launch import launch, processors
from packweight.kernels.triton.operands import Operand, WeightArguments
from packweight.kernels.triton.spans import add_header, decode_blocks, decode_spans, find_rows, span_weights
from packweight.kernels.triton.tables import find_tables

SKINNY_TOKENS = 16


class Product(NamedTuple):
    x: Tensor  # of a 16-bit type, aligned to 16 bytes, with the stored columns
    matrix: Operand  # of whole tiles
    bias: Tensor | None
    column: int  # of `out`, where its outputs start


class Member(NamedTuple):
    index: Any  # of its input and its bias, as a constant
    weight: WeightArguments
    column: Any


class LoopGroup(NamedTuple):
    """Matrices that share one copy of the loop."""

    decoder: Any
    form: Any
    members: tuple[Member, ...]


@triton.jit
def _own_inputs(x: tensor, count: tensor, spans: tensor, start: tensor, SPAN: constexpr, WARPS: constexpr) -> tensor:
    """A piece of the spans from `start` for 8 tokens. Each thread reads what it will hold, 16 bytes at a time."""
    thread = tl.arange(0, 32 * WARPS)[:, None]
    token, span = thread // 4 % 8, start + thread // 32 * 4 + thread % 4
    x += (token * spans + span) * SPAN + tl.arange(0, 8)[None, :]
    parts: tl.tuple = ()
    for column in tl.static_range(0, PIECE, 8):
        parts += (tl.load(x + column, (token < count) & (span < spans), other=0.0),)
    return as_operand(joined(parts).permute(0, 2, 1).reshape(32 * WARPS, 1, PIECE))


@triton.jit
def _shared_inputs(x: tensor, count: tensor, spans: tensor, start: tensor, SPAN: constexpr, WARPS: constexpr) -> tensor:
    """The same for 16 tokens. A warp reads neighbouring addresses, and deals the values out through shared memory.

    Read as above, the values of 32 threads would lie in the same few banks of the L1 cache.
    """
    thread = tl.arange(0, 32 * WARPS)[:, None]
    token, span = thread // 4 % 8, start + thread // 32 * 4
    x += (token * spans + span) * SPAN + thread % 4 * 8 + tl.arange(0, 8)[None, :]
    parts: tl.tuple = ()
    for first in tl.static_range(0, 16, 8):
        for i in tl.static_range(4):
            present = (token < count - first) & (span < spans - i)
            parts += (tl.load(x + first * spans * SPAN + i * SPAN, present, other=0.0),)
    values = opaque(joined(parts)).reshape(WARPS, 8, PIECE // 2, 2, 2, 4).permute(0, 4, 1, 2, 5, 3)
    return values.reshape(WARPS, 16, 4 * PIECE)


@triton.jit
def _sums_of_eight(
    x: tensor,
    count: tensor,
    weight: WeightArguments,
    tables: Tables,
    rows: Cursor,
    DECODER: constexpr,
    FORM: constexpr,
    STEPS: constexpr,
) -> tensor:
    """Each thread asks for STEPS spans at once, and other warps work while it waits."""
    WARPS: constexpr = rows.pointer.shape[0] // 32
    thread = tl.arange(0, 32 * WARPS)[:, None]
    span = thread // 32 * 4 + thread % 4
    sums = tl.zeros((WARPS, 16, 8), tl.float32)
    for start in range(0, weight.spans, STEPS * 4 * WARPS):
        blocks: tl.tuple = ()
        decoded: tl.tuple = ()
        for step in tl.static_range(STEPS):
            blocks += (decode_blocks(weight, tables, rows, start + step * 4 * WARPS + span, DECODER, FORM),)
        if FORM.scales == "nested":  # such a header waits for one load before it starts the next
            keep_loads_in_order()
        for step in tl.static_range(STEPS):
            decoded += (add_header(blocks[step], weight, tables, rows, start + step * 4 * WARPS + span, FORM),)
        if not FORM.exact and FORM.levels <= 16:  # values that are looked up in memory would spill
            keep_loads_in_order()
        for step in tl.static_range(STEPS):
            weights = pieces(span_weights(decoded[step], FORM, x.dtype.element_ty))
            for i in tl.static_range(len(weights)):
                inputs = _own_inputs(x + i * PIECE, count, weight.spans, start + step * 4 * WARPS, FORM.span, WARPS)
                sums = tl.dot(as_operand(weights[i]), inputs.permute(0, 2, 1), sums)
    return sums


@triton.jit
def _sums_of_sixteen(
    x: tensor, count: tensor, weight: WeightArguments, tables: Tables, rows: Cursor, DECODER: constexpr, FORM: constexpr
) -> tensor:
    """Few warps fit on a processor here, so each asks for its next spans before it multiplies, if it can."""
    WARPS: constexpr = rows.pointer.shape[0] // 32
    thread = tl.arange(0, 32 * WARPS)[:, None]
    span = thread // 32 * 4 + thread % 4
    sums = tl.zeros((WARPS, 32, 16), tl.float32)
    if FORM.is_compact:
        ahead = decode_spans(weight, tables, rows, span, DECODER, FORM)
    for start in range(0, weight.spans, 4 * WARPS):
        inputs: tl.tuple = ()
        for column in tl.static_range(0, constexpr(FORM.span), PIECE):
            inputs += (_shared_inputs(x + column, count, weight.spans, start, FORM.span, WARPS),)
        if FORM.is_compact:
            decoded = ahead
            ahead = decode_spans(weight, tables, rows, start + 4 * WARPS + span, DECODER, FORM)
        else:
            decoded = decode_spans(weight, tables, rows, start + span, DECODER, FORM)
        weights = pieces(span_weights(decoded, FORM, x.dtype.element_ty))
        for i in tl.static_range(len(weights)):
            sums = tl.dot(as_operand(weights[i]), inputs[i].permute(0, 2, 1), sums)
    return sums


@triton.jit
def _either(condition: tensor, this: WeightArguments, that: WeightArguments) -> WeightArguments:
    return WeightArguments(
        tl.where(condition, this.data, that.data),
        tl.where(condition, this.shared, that.shared),
        tl.where(condition, this.rows, that.rows),
        tl.where(condition, this.tiled_rows, that.tiled_rows),
        tl.where(condition, this.spans, that.spans),
        tl.where(condition, this.row_bytes, that.row_bytes),
        tl.where(condition, this.header_bytes, that.header_bytes),
        tl.where(condition, this.byte_codes_at, that.byte_codes_at),
        tl.where(condition, this.shared_words, that.shared_words),
        tl.where(condition, this.scale_table_at, that.scale_table_at),
        tl.where(condition, this.runs_at, that.runs_at),
    )


@triton.jit
def _find_member(tile: tensor, members: tl.tuple, xs: tl.tuple, ROWS: constexpr) -> tl.tuple:
    """A tile's member, with its input, weight and column; the tile's first row there; and the family's tiles."""
    member, x, weight, column = 0, xs[members[0].index], members[0].weight, members[0].column
    first_row, tiles = tile * ROWS, tl.cdiv(weight.rows, ROWS)
    for i in tl.static_range(1, len(members)):
        reached = tile >= tiles
        member, x = tl.where(reached, i, member), tl.where(reached, xs[members[i].index], x)
        weight, column = _either(reached, members[i].weight, weight), tl.where(reached, members[i].column, column)
        first_row = tl.where(reached, (tile - tiles) * ROWS, first_row)
        tiles += tl.cdiv(members[i].weight.rows, ROWS)
    return member, x, weight, column, first_row, tiles


@triton.jit
def _run_family(
    out: tensor,
    xs: tl.tuple,
    biases: tl.tuple,
    family: LoopGroup,
    tile: tensor,
    expert: tensor,
    first: tensor,
    count: tensor,
    out_stride: tensor,
    TOKENS: constexpr,
    WARPS: constexpr,
) -> tensor:
    """Computes the tile if it is this family's. Returns its number among the tiles of the families that follow."""
    ROWS: constexpr = 2 * TOKENS
    RUN: constexpr = ROWS // 8  # neighbouring rows of a thread
    FORM: constexpr = family.form.value
    member, x, weight, column, first_row, tiles = _find_member(tile, family.members, xs, ROWS)
    if (tile >= 0) & (tile < tiles):
        x += first * weight.spans * FORM.span
        row = first_row + tl.arange(0, 32 * WARPS)[:, None] // 4 % 8 * RUN + tl.arange(0, RUN)[None, :]
        tables, rows = find_tables(weight, expert, FORM), find_rows(weight, expert, row, FORM)
        if TOKENS == 8:
            # Where programs are few, short spans alone would keep too few bytes on their way from memory.
            STEPS: constexpr = 2 if WARPS == 8 and FORM.span_bytes <= 24 else 1
            sums = _sums_of_eight(x, count, weight, tables, rows, family.decoder, FORM, STEPS)
        else:
            sums = _sums_of_sixteen(x, count, weight, tables, rows, family.decoder, FORM)
        line, token = tl.arange(0, ROWS)[:, None], tl.arange(0, TOKENS)[None, :]
        row, total = first_row + line % 8 * RUN + line // 8, tl.sum(sums, 0)
        for i in tl.static_range(len(family.members)):
            if biases[family.members[i].index] is not None:
                bias = biases[family.members[i].index] + expert * weight.rows + row
                total += tl.load(bias, row < tl.where(member == i, weight.rows, 0), other=0.0).to(tl.float32)
        target = out + (first + token) * out_stride + column + row
        tl.store(target, narrowed(total, out.dtype.element_ty), (token < count) & (row < weight.rows))
    return tile - tiles


@triton.jit(do_not_specialize=["tokens", "slots", "out_stride", "experts"])
def _skinny(
    out: tensor,
    xs: tl.tuple,
    biases: tl.tuple,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    families: tl.tuple,
    FAMILIES: constexpr,  # Triton 3.6 cannot take the length of a tuple that holds a Form
    tokens: tensor,
    slots: tensor,
    out_stride: tensor,
    TOKENS: constexpr,
    WARPS: constexpr,
) -> None:
    expert, first, stop = find_tokens(tl.program_id(0) % slots, tokens, m_sizes, experts, TOKENS, EXPERTS)
    if first >= stop:
        return
    tile, count = tl.program_id(0) // slots, (stop - first).to(tl.int32)
    for i in tl.static_range(FAMILIES):
        tile = _run_family(out, xs, biases, families[i], tile, expert, first, count, out_stride, TOKENS, WARPS)


def _families(products: Sequence[Product]) -> tuple[LoopGroup, ...]:
    members: dict[tuple, list[Member]] = {}
    for index, (_, (weight, decoder, form), _, column) in enumerate(products):
        members.setdefault((decoder, form), []).append(Member(constexpr(index), weight, column))
    return tuple(LoopGroup(decoder, constexpr(form), tuple(each)) for (decoder, form), each in members.items())


def skinny(out: Tensor, products: Sequence[Product], groups: Groups) -> None:
    tokens = out.shape[0]
    size = 8 if tokens <= max(8, 4 * groups.experts) else 16
    slots = groups.slots(tokens, size)
    programs = slots * sum(ceil_div(product.matrix.weight.rows, 2 * size) for product in products)
    crowd = programs / processors(out.device)
    # Where it can be had, all programs are on the device at once.
    if size == 16:
        warps, registers = 2 if crowd > 2 else 4 if crowd > 1 else 8, 255
    elif crowd >= 4:
        fit = groups.m_sizes is None and all(product.matrix.form.span_bytes <= 40 for product in products)
        warps, registers = 4, 72 if fit else 128
    else:
        warps, registers = 8, 128
    xs, biases = tuple(product.x for product in products), tuple(product.bias for product in products)
    families = _families(products)
    arguments = (*groups.arguments(), families, len(families), tokens, slots, out.stride(0), size, warps)
    launch(_skinny, (programs, 1, 1), out, xs, biases, *arguments, num_warps=warps, num_stages=1, maxnreg=registers)
