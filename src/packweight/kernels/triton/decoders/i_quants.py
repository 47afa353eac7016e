"""The IQ1, IQ2 and IQ3 types. `tables.shared` is their grid, a byte for each value (see `grid_words`)."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.kernels.triton.fields import (
    EACH_BYTE,
    Cursor,
    Tables,
    bits_to_bytes,
    element,
    half,
    odd_half,
    word,
    words,
)
from packweight.kernels.triton.instructions import look_up


@triton.jit
def _even_signs(bits: tensor) -> tensor:
    """The low seven bits, and an eighth that makes their number even."""
    seven = bits & 127
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7


@triton.jit
def _packed_signs(sevens: tensor) -> tensor:
    signs = _even_signs(sevens)
    for i in tl.static_range(1, 4):
        signs |= _even_signs(sevens >> 7 * i) << 8 * i
    return signs


@triton.jit
def _signed(points: tl.tuple, signs: tensor) -> tl.tuple:
    """128 + m or 128 - m for each magnitude m. None is zero, so no carry leaves its byte."""
    negative = bits_to_bytes(signs)
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        codes += ((points[i] ^ 128 * EACH_BYTE ^ negative[i] * 255) + negative[i],)
    return codes


@triton.jit
def _eights(tables: Tables, qs: tensor, qh: tensor, STEP: constexpr, BITS: constexpr) -> tl.tuple:
    """Four points of eight values. An index is a byte of qs under BITS bits of qh, which are STEP bits apart."""
    points: tl.tuple = ()
    for i in tl.static_range(4):
        points += look_up(tables.shared, qs >> 8 * i & 255 | (qh >> STEP * i & 2**BITS - 1) << 8, 2)
    return points


@triton.jit
def _fours(tables: Tables, qs: tl.tuple, qh: tensor) -> tl.tuple:
    """Eight points of four values. An index is a byte of qs under one bit of qh."""
    points: tl.tuple = ()
    for i in tl.static_range(8):
        points += look_up(tables.shared, qs[i // 4] >> 8 * (i % 4) & 255 | (qh >> i & 1) << 8, 1)
    return points


@triton.jit
def _scale(d: tensor, nibble: tensor, unit: tensor) -> tensor:
    return d * (0.5 + (nibble & 15).to(tl.float32)) * unit


@triton.jit
def iq2_xxs(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    qs, extra = words(block, 2 + 8 * part, 2)
    codes = _signed(_eights(tables, qs, 0, 0, 0), _packed_signs(extra))
    return codes, 128.0, (_scale(odd_half(block, 0), extra >> 28, 0.25),), ()


@triton.jit
def iq2_xs(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    d, qs, scales = odd_half(block, 0), words(block, 2 + 8 * part, 2), element(block, 66, part, 8)
    points: tl.tuple = ()
    signs = tl.cast(0, tl.uint32)
    for i in tl.static_range(4):
        entry = qs[i // 2] >> 16 * (i % 2)
        points += look_up(tables.shared, entry & 511, 2)
        signs |= _even_signs(entry >> 9) << 8 * i
    return _signed(points, signs), 128.0, (_scale(d, scales, 0.25), _scale(d, scales >> 4, 0.25)), ()


@triton.jit
def iq2_s(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    d, scales = odd_half(block, 0), element(block, 74, part, 8)
    points = _eights(tables, word(block, 2 + 4 * part), element(block, 66, part, 8), 2, 2)
    codes = _signed(points, word(block, 34 + 4 * part))
    return codes, 128.0, (_scale(d, scales, 0.25), _scale(d, scales >> 4, 0.25)), ()


@triton.jit
def iq3_xxs(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    extra = word(block, 66 + 4 * part)
    codes = _signed(_fours(tables, words(block, 2 + 8 * part, 2), 0), _packed_signs(extra))
    return codes, 128.0, (_scale(odd_half(block, 0), extra >> 28, 0.5),), ()


@triton.jit
def iq3_s(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    points = _fours(tables, words(block, 2 + 8 * part, 2), element(block, 66, part, 8))
    scale = _scale(odd_half(block, 0), word(block, 106) >> 4 * part, 2.0)
    return _signed(points, word(block, 74 + 4 * part)), 128.0, (scale,), ()


@triton.jit
def _in_eighths(point: tensor, below: tensor) -> tensor:
    """9 + 8 * (value + delta) from bytes of value + 1. Delta is 1/8, or -1/8 if the lowest bit of `below` is set."""
    return point << 3 | ((below & 1) ^ 1) * (2 * EACH_BYTE)


@triton.jit
def iq1_s(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    qh = element(block, 34, part, 16)
    codes = [_in_eighths(point, qh >> 15) for point in _eights(tables, word(block, 2 + 4 * part), qh, 3, 3)]
    return codes, 9.0, (_scale(odd_half(block, 0), qh >> 12 & 7, 0.25),), ()


@triton.jit
def iq1_m(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    qh = element(block, 32, part, 16)
    points = _eights(tables, word(block, 4 * part), qh, 4, 3)
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        codes += (_in_eighths(points[i], qh >> 4 * (i // 2) + 3),)
    first, second = words(block, 48, 2)
    d = half(first >> 12 & 0xF | first >> 24 & 0xF0 | second >> 4 & 0xF00 | second >> 16 & 0xF000)
    scales = tl.where(part < 4, first, second) >> 8 * (part & 2) + 6 * (part & 1)
    return codes, 9.0, (_scale(d, scales & 7, 0.25), _scale(d, scales >> 3 & 7, 0.25)), ()
