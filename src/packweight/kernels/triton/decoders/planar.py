"""Codes in bit planes (see formats/planar.py). Their scales are in the row's header."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.formats.blocks import UINT_WIDTHS
from packweight.kernels.triton.decoders.lookup import sixteen_levels
from packweight.kernels.triton.fields import (
    EACH_BYTE,
    Cursor,
    Tables,
    combine,
    joined,
    parted,
    planes,
    single,
    word,
    words,
)
from packweight.kernels.triton.instructions import byte_of, look_up, permute_bytes

_WIDTHS = constexpr(UINT_WIDTHS)
_RUNS = constexpr(len(UINT_WIDTHS))


@triton.jit
def _codes(block: Cursor, BITS: constexpr) -> tl.tuple:
    FIRST: constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    codes = planes(words(block, 0, FIRST), FIRST)
    if BITS > FIRST:
        codes = combine(codes, planes(words(block, 4 * FIRST, BITS - FIRST), BITS - FIRST), FIRST)
    return codes


@triton.jit
def _looked_up(block: Cursor, tables: Tables, BITS: constexpr, VALUES: constexpr) -> tl.tuple:
    codes = _codes(block, BITS)
    values: tl.tuple = ()
    for i in tl.static_range(32):
        values += look_up(tables.shared, byte_of(codes[i // 4], i % 4), VALUES)
    return [single(value) for value in values], 0.0, (), ()


@triton.jit
def _from_table(block: Cursor, tables: Tables, BITS: constexpr) -> tl.tuple:
    if len(tables.levels) == 0:
        decoded = _looked_up(block, tables, BITS, 1)
    elif BITS == 4:
        decoded = sixteen_levels(words(block, 0, 4), tables.levels), 128.0, (tables.step,), ()
    else:
        indices = [permute_bytes(codes | codes >> 4, 0, 0x20) for codes in _codes(block, BITS)]
        codes = [permute_bytes(tables.levels[0], tables.levels[BITS - 2], index) for index in indices]
        decoded = codes, 128.0, (tables.step,), ()
    return decoded


@triton.jit
def _from_pairs(block: Cursor, tables: Tables, BITS: constexpr) -> tl.tuple:
    if len(tables.levels) == 0:
        decoded = _looked_up(block, tables, BITS, 2)
    else:
        codes = _codes(block, BITS)
        each: tl.tuple = ()
        for i in tl.static_range(32):
            each += (byte_of(codes[i // 4], i % 4),)
        index = joined(each).to(tl.int32)
        # One gather for all, since each passes the table through shared memory.
        pairs = parted(tl.gather(tables.levels[0], index.reshape(index.numel), 0).reshape(index.shape), 5)
        fours: tl.tuple = ()
        for i in tl.static_range(0, 32, 2):
            fours += (permute_bytes(pairs[i], pairs[i + 1], 0x5410),)
        decoded = fours, 128.0, (tables.step,), ()
    return decoded


@triton.jit
def uint2(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _codes(block, 2), 2.0, (), ()


@triton.jit
def uint3(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _codes(block, 3), 4.0, (), ()


@triton.jit
def uint4(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _codes(block, 4), 8.0, (), ()


@triton.jit
def uint5(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _codes(block, 5), 16.0, (), ()


@triton.jit
def uint6(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _codes(block, 6), 32.0, (), ()


@triton.jit
def uint8(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _codes(block, 8), 128.0, (), ()


@triton.jit
def table2(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _from_table(block, tables, 2)


@triton.jit
def table3(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _from_table(block, tables, 3)


@triton.jit
def table4(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _from_table(block, tables, 4)


@triton.jit
def pair2(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _from_pairs(block, tables, 4)


@triton.jit
def pair3(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _from_pairs(block, tables, 6)


@triton.jit
def pair4(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _from_pairs(block, tables, 8)


@triton.jit
def _any_plane(row: Cursor, start: tensor, width: tensor, last: tensor, MOST: constexpr) -> tl.tuple:
    """`planes` for a width of up to MOST bits that is known only at run time. A width of 0 gives zeros."""
    source: tl.tuple = ()
    for i in tl.static_range(MOST):
        source += (word(row, 4 * tl.minimum(start + (i & tl.maximum(width - 1, 0)), last)),)
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        codes += (source[i % MOST] >> (i & -width) & ((1 << width) - 1).to(tl.uint32) * EACH_BYTE,)
    return codes


@triton.jit
def mixed(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    """The whole row is one block. No run lengths, however wrong, lead outside it."""
    start, bits, before = tl.zeros_like(part), tl.full(part.shape, 2, tl.int32), part
    for i in tl.static_range(_RUNS):
        run = tl.maximum(tl.load(tables.runs + i), 0)
        bits = tl.where((before >= 0) & (before < run), _WIDTHS[i], bits)
        start += _WIDTHS[i] * tl.minimum(tl.maximum(before, 0), run)
        before = tl.maximum(before - run, -1)
    first = tl.where(bits == 8, 8, tl.where(bits >= 4, 4, 2))
    low = _any_plane(block, start, first, tables.last_word, 8)
    high = _any_plane(block, start + first, bits - first, tables.last_word, 2)
    return combine(low, high, first), (1 << bits - 1).to(tl.float32), (), ()
