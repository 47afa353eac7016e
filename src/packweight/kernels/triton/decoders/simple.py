"""The GGUF types with one float16 scale for a block, and perhaps a minimum."""

import triton
import triton.language as tl
from triton.language import tensor

from packweight.kernels.triton.fields import (
    EACH_BYTE,
    Cursor,
    Tables,
    bits_to_bytes,
    combine,
    half,
    odd_half,
    plane,
    planes,
    word,
    words,
)


@triton.jit
def q1_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return [2 * bits for bits in bits_to_bytes(word(block, 2 + 4 * part))], 1.0, (odd_half(block, 0),), ()


@triton.jit
def q2_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    qs = words(block, 2 + 8 * part, 2)
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        four = qs[i // 4] >> 8 * (i % 4) & 255
        four |= four << 12
        codes += ((four | four << 6) & 3 * EACH_BYTE,)
    return codes, 1.0, (odd_half(block, 0),), ()


@triton.jit
def q4_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return planes(words(block, 2, 4), 4), 8.0, (odd_half(block, 0),), ()


@triton.jit
def q4_1(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    d_m = word(block, 0)
    return planes(words(block, 4, 4), 4), 0.0, (half(d_m),), (half(d_m >> 16),)


@triton.jit
def _five_bits(block: Cursor, qh: tensor) -> tl.tuple:
    return combine(planes(words(block, qh + 4, 4), 4), bits_to_bytes(word(block, qh)), 4)


@triton.jit
def q5_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _five_bits(block, 2), 16.0, (odd_half(block, 0),), ()


@triton.jit
def q5_1(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    d_m = word(block, 0)
    return _five_bits(block, 4), 0.0, (half(d_m),), (half(d_m >> 16),)


@triton.jit
def q8_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return [qs ^ 128 * EACH_BYTE for qs in words(block, 2, 8)], 128.0, (odd_half(block, 0),), ()


@triton.jit
def _digits(qs: tensor, place: tensor) -> tensor:
    """The base-3 digit `place` of each byte. Bytes are multiplied two at a time, with room to overflow."""
    power = tl.where(place == 4, 81, 0x1B090301 >> 8 * (place & 3) & 255)
    even = ((qs & 0x00FF00FF) * power & 0x00FF00FF) * 3
    odd = ((qs >> 8 & 0x00FF00FF) * power & 0x00FF00FF) * 3
    return even >> 8 & 0x00030003 | odd & 0x03000300


@triton.jit
def tq1_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    """Five digits of 32 bytes, then five digits of 16 bytes, then four digits of 4 bytes."""
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        in_qh = 8 * part + i >= 60
        index = tl.where(part < 5, i, tl.where(in_qh, 12, 8 + i % 4))
        place = tl.where(part < 5, part, tl.where(in_qh, i % 4, 2 * (part - 5) + i // 4))
        codes += (_digits(word(block, 4 * index), place),)
    return codes, 1.0, (odd_half(block, 52),), ()


@triton.jit
def tq2_0(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return plane(words(block, 32 * (part >> 2), 8), 2 * (part & 3), 2), 1.0, (odd_half(block, 64),), ()
