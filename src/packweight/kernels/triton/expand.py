"""Decoding rows into memory, for dequantize, gather and the vendor's matrix product."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.formats.matrix import PackedMatrix
from packweight.kernels.triton.launch import launch
from packweight.kernels.triton.operands import WeightArguments, operand
from packweight.kernels.triton.spans import TILE_ROWS, decode_tile, find_rows
from packweight.kernels.triton.tables import find_tables

BLOCK_COLUMNS = 512


@triton.jit(do_not_specialize=["count", "first_span"])
def _expand(
    out: tensor,
    ids: tensor,
    weight: WeightArguments,
    DECODER: constexpr,
    FORM: constexpr,
    count: tensor,
    columns: tensor,
    first_span: tensor,
    COLUMNS: constexpr,
) -> None:
    # Neighbouring programs take neighbouring columns, so that memory is read and written in order.
    across = tl.cdiv(columns, COLUMNS)
    place = tl.program_id(0) // across * TILE_ROWS + tl.arange(0, TILE_ROWS)
    start = tl.program_id(0) % across
    row = place
    if ids is not None:
        wanted = tl.load(ids + place, place < count, other=0)
        known = (wanted >= 0) & (wanted < weight.rows)
        row = tl.where(known, wanted, 0).to(tl.int32)
    span = first_span + start * (COLUMNS // FORM.span) + tl.arange(0, COLUMNS // FORM.span)
    rows = find_rows(weight, 0, row[None, :], FORM)
    tile = decode_tile(weight, find_tables(weight, 0, FORM), rows, span, DECODER, FORM, out.dtype.element_ty)
    if ids is not None:
        tile = tl.where(known[:, None], tile, tl.zeros_like(tile))
    column = start * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + place[:, None].to(tl.int64) * columns + column, tile, (place[:, None] < count) & (column < columns))


def expand(out: Tensor, matrix: PackedMatrix, ids: Tensor | None = None, first_column: int = 0) -> None:
    """Fills the contiguous `out` with stored columns of the rows `ids`, or of all. An id out of range gives zeros."""
    source = operand(matrix, exact=True, scattered=ids is not None)
    count, columns = out.shape
    block = BLOCK_COLUMNS if source.form.whole_tiles else 8 * source.form.span
    programs = ceil_div(count, TILE_ROWS.value) * ceil_div(columns, block)
    launch(_expand, (programs, 1, 1), out, ids, *source, count, columns, first_column // source.form.span, block)
