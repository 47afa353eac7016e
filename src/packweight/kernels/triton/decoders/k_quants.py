"""The K types. formats/gguf/k_quants.py shows their fields."""

import triton
import triton.language as tl
from triton.language import tensor

from packweight.kernels.triton.fields import (
    Cursor,
    Tables,
    combine,
    element,
    half,
    odd_half,
    plane,
    planes,
    word,
    words,
)
from packweight.kernels.triton.instructions import byte_as_float


@triton.jit
def _two_scales(d: tensor, pair: tensor, zero: tensor) -> tl.tuple:
    """`d * (byte - zero)` for the two low bytes."""
    return d * byte_as_float(pair, 0, zero), d * byte_as_float(pair, 1, zero)


@triton.jit
def q2_k(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    scales, d_dmin = element(block, 0, part, 16), word(block, 80)
    codes = plane(words(block, 16 + 32 * (part >> 2), 8), 2 * (part & 3), 2)
    offsets = _two_scales(-1 * half(d_dmin >> 16), scales >> 4 & 0x0F0F, 0.0)
    return codes, 0.0, _two_scales(half(d_dmin), scales & 0x0F0F, 0.0), offsets


@triton.jit
def q3_k(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    hmask = plane(words(block, 0, 8), part, 1)
    qs = plane(words(block, 32 + 32 * (part >> 2), 8), 2 * (part & 3), 2)
    scales_l = element(block, 96, part & 3, 16) >> (part & 4) & 0x0F0F
    scales_h = element(block, 104, part & 1, 16) >> (part & 6) & 0x0303
    return combine(qs, hmask, 2), 4.0, _two_scales(odd_half(block, 108), scales_l | scales_h << 4, 32.0), ()


@triton.jit
def _affine(block: Cursor, part: tensor, codes: tl.tuple) -> tl.tuple:
    d_dmin = word(block, 0)
    first, second, third = [each >> 16 * (part & 1) for each in words(block, 4, 3)]
    scales = tl.where(part < 2, first & 0x3F3F, third & 0x0F0F | first >> 2 & 0x3030)
    mins = tl.where(part < 2, second & 0x3F3F, third >> 4 & 0x0F0F | second >> 2 & 0x3030)
    return codes, 0.0, _two_scales(half(d_dmin), scales, 0.0), _two_scales(-1 * half(d_dmin >> 16), mins, 0.0)


@triton.jit
def q4_k(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return _affine(block, part, planes(words(block, 16 + 32 * part, 8), 4))


@triton.jit
def q5_k(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    qh = words(block, 16, 8)
    high = plane(qh, 2 * part, 1) + plane(qh, 2 * part + 1, 1)
    return _affine(block, part, combine(planes(words(block, 48 + 32 * part, 8), 4), high, 4))


@triton.jit
def q6_k(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    ql = plane(words(block, 64 * (part >> 2) + 32 * (part & 1), 8), 2 * (part & 2), 4)
    qh = plane(words(block, 128 + 32 * (part >> 2), 8), 2 * (part & 3), 2)
    scales = element(block, 192, part, 16) ^ 0x8080
    return combine(ql, qh, 4), 32.0, _two_scales(odd_half(block, 208), scales, 128.0), ()
