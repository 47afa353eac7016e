"""formats/basis.py in one kernel: input order, padding and the fast Walsh-Hadamard transform, in either direction."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.formats.matrix import PackedMatrix
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.instructions import narrowed
from packweight.kernels.triton.launch import launch

_BLOCK = constexpr(1024)


@triton.jit
def _butterflies(values: tensor, LEVELS: constexpr) -> tensor:
    """H times each run of 2^LEVELS values. A level transforms the lowest bit of the index and makes it the highest."""
    for _ in tl.static_range(LEVELS):
        even, odd = values.reshape(_BLOCK >> LEVELS, 2 ** (LEVELS - 1), 2).split()
        values = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(_BLOCK)
    return values


@triton.jit
def _places(column: tensor, columns: tensor, order: tensor) -> tl.tuple:
    """Where these stored columns are in a row of `columns` values, and which of them are there at all."""
    present = column < columns
    if order is not None:
        column = tl.load(order + column, present, other=-1)
        present = (column >= 0) & (column < columns)
    return column, present


@triton.jit(do_not_specialize=["experts", "shared_words"])
def _change_basis(
    out: tensor,
    x: tensor,
    inputs: tensor,
    outputs: tensor,
    order: tensor,
    shared_words: tensor,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    LEVELS: constexpr,
    BLOCKS: constexpr,
    TO_STORED: constexpr,
) -> None:
    expert, token, _ = find_tokens(tl.program_id(0), tl.num_programs(0), m_sizes, experts, 1, EXPERTS)
    if order is not None:
        order += expert.to(tl.int64) * shared_words
    block, within = tl.program_id(1), tl.arange(0, _BLOCK)
    # A rotation of several BLOCKS is a signed sum of them, and then a rotation within the block.
    values = tl.zeros((_BLOCK,), tl.float32)
    for other in range(BLOCKS):
        column = (block // BLOCKS * BLOCKS + other) * _BLOCK + within
        column, present = _places(column, inputs, order if TO_STORED else None)
        term = tl.load(x + token * inputs + column, present, other=0.0).to(tl.float32)
        common = block & other
        parity = 0x6996 >> ((common ^ common >> 4) & 15) & 1
        values += tl.where(parity == 1, -term, term)
    if LEVELS > 0:
        values = _butterflies(values, LEVELS) * (BLOCKS << LEVELS) ** -0.5
    column, present = _places(block * _BLOCK + within, outputs, None if TO_STORED else order)
    tl.store(out + token * outputs + column, narrowed(values, out.dtype.element_ty), present)


def change_basis(out: Tensor, x: Tensor, matrix: PackedMatrix, groups: Groups, to_stored: bool) -> None:
    """From [tokens, columns] to [tokens, stored columns], or back. Both are contiguous."""
    layout = matrix.layout
    launch(
        _change_basis,
        (len(x), ceil_div(out.shape[1], _BLOCK.value), 1),
        *(out, x, x.shape[1], out.shape[1]),
        matrix.section("order") if layout.ordered else None,
        layout.shared_words,
        *(groups if layout.ordered else Groups()).arguments(),
        min(layout.rotation or 1, _BLOCK.value).bit_length() - 1,
        ceil_div(layout.rotation or 1, _BLOCK.value),
        to_stored,
    )
