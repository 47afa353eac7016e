"""The K types: 256 values whose groups of 16 or 32 have small integer scales under one float16 `d`."""

import torch
from torch import Tensor

from packweight.formats.gguf.fields import fields, half, spread, unpack

__all__ = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]


def q2_k(blocks: Tensor) -> Tensor:
    scales, qs, d, dmin = fields(blocks, scales=16, qs=64, d=2, dmin=2)
    return spread(half(d) * (scales & 15), 16) * unpack(qs, 2, span=32) - spread(half(dmin) * (scales >> 4), 16)


def q3_k(blocks: Tensor) -> Tensor:
    hmask, qs, scales_l, scales_h, d = fields(blocks, hmask=32, qs=64, scales_l=8, scales_h=4, d=2)
    scales = (unpack(scales_l, 4, span=8) | unpack(scales_h, 2, span=4) << 4).float() - 32
    codes = (unpack(qs, 2, span=32) | unpack(hmask, 1, span=32) << 2).float() - 4
    return spread(half(d) * scales, 16) * codes


def _affine(d: Tensor, dmin: Tensor, packed: Tensor, codes: Tensor) -> Tensor:
    """Twelve bytes hold eight scales (A to H) and eight minimums (a to h) of 6 bits.

    first   EEAAAAAA FFBBBBBB GGCCCCCC HHDDDDDD
    second  eeaaaaaa ffbbbbbb ggcccccc hhdddddd
    third   eeeeEEEE ffffFFFF ggggGGGG hhhhHHHH
    """
    first, second, third = packed.split(4, dim=1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], dim=1)
    mins = torch.cat([second & 63, third >> 4 | second >> 6 << 4], dim=1)
    return spread(half(d) * scales, 32) * codes - spread(half(dmin) * mins, 32)


def q4_k(blocks: Tensor) -> Tensor:
    d, dmin, scales, qs = fields(blocks, d=2, dmin=2, scales=12, qs=128)
    return _affine(d, dmin, scales, unpack(qs, 4, span=32))


def q5_k(blocks: Tensor) -> Tensor:
    d, dmin, scales, qh, qs = fields(blocks, d=2, dmin=2, scales=12, qh=32, qs=128)
    return _affine(d, dmin, scales, unpack(qs, 4, span=32) | unpack(qh, 1, span=32) << 4)


def q6_k(blocks: Tensor) -> Tensor:
    ql, qh, scales, d = fields(blocks, ql=128, qh=64, scales=16, d=2)
    codes = (unpack(ql, 4, span=64) | unpack(qh, 2, span=32) << 4).float() - 32
    return spread(half(d) * scales.view(torch.int8), 16) * codes
