"""The 4-bit types with 16 fixed levels, which are looked up in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.formats.gguf.lookup import FP4_LEVELS, IQ4_LEVELS
from packweight.kernels.triton.fields import (
    Cursor,
    Tables,
    field,
    half,
    odd_half,
    single,
    word,
    words,
)
from packweight.kernels.triton.instructions import in_every_thread, permute_bytes


def _as_bytes(levels: tuple[int, ...]) -> constexpr:
    return constexpr(int.from_bytes(bytes(level + 128 for level in levels), "little"))


_IQ4 = _as_bytes(IQ4_LEVELS)
_FP4 = _as_bytes(FP4_LEVELS)


@triton.jit
def _four_levels(index: tensor, choice: tensor, table: tl.tuple) -> tensor:
    return permute_bytes(permute_bytes(table[0], table[1], index), permute_bytes(table[2], table[3], index), choice)


@triton.jit
def sixteen_levels(qs: tl.tuple, table: tl.tuple) -> tl.tuple:
    """128 + level for the low nibbles, then the high ones. Three bits pick from each half table, and one a half."""
    low: tl.tuple = ()
    high: tl.tuple = ()
    for i in tl.static_range(len(qs)):
        index, choice = qs[i] & 0x77777777, qs[i] >> 1 & 0x44444444 | 0x32103210
        first, second = _four_levels(index, choice, table), _four_levels(index >> 16, choice >> 16, table)
        low += (permute_bytes(first, second, 0x6420),)
        high += (permute_bytes(first, second, 0x7531),)
    return low + high


@triton.jit
def _levels(qs: tl.tuple, LEVELS: constexpr) -> tl.tuple:
    table: tl.tuple = ()
    for i in tl.static_range(4):
        table += (in_every_thread(tl.cast(LEVELS >> 32 * i & 0xFFFFFFFF, tl.uint32)),)
    return sixteen_levels(qs, table)


@triton.jit
def iq4_nl(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _levels(words(block, 2, 4), _IQ4), 128.0, (odd_half(block, 0),), ()


@triton.jit
def iq4_xs(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    d_scales_h, scales_l = words(block, 0, 2)
    scale = scales_l >> 4 * part & 15 | (d_scales_h >> 16 + 2 * part & 3) << 4
    return _levels(words(block, 8 + 16 * part, 4), _IQ4), 128.0, (half(d_scales_h) * (scale.to(tl.float32) - 32),), ()


@triton.jit
def mxfp4(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    e = field(block, 0, tl.uint8)
    return _levels(words(block, 1, 4), _FP4), 128.0, (single(tl.where(e < 2, (e + 1) << 21, (e - 1) << 23)),), ()


@triton.jit
def nvfp4(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    d = word(block, 0)
    codes: tl.tuple = ()
    scales: tl.tuple = ()
    for i in tl.static_range(4):
        codes += _levels(words(block, 4 + 8 * i, 2), _FP4)
        e4m3 = d >> 8 * i & 255
        scales += (single(tl.where(e4m3 == 0x7F, 0, e4m3 & 0x7F) << 20) * 2.0**119,)
    return codes, 128.0, scales, ()
