"""The types with one float16 scale `d` for a short block, and perhaps a minimum `m`."""

import torch
from torch import Tensor

from packweight.formats.gguf.fields import fields, half, unpack

__all__ = ["q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]


def q1_0(blocks: Tensor) -> Tensor:
    d, qs = fields(blocks, d=2, qs=16)
    return half(d) * (2 * unpack(qs, 1).float() - 1)


def q2_0(blocks: Tensor) -> Tensor:
    d, qs = fields(blocks, d=2, qs=16)
    return half(d) * (unpack(qs, 2).float() - 1)


def q4_0(blocks: Tensor) -> Tensor:
    d, qs = fields(blocks, d=2, qs=16)
    return half(d) * (unpack(qs, 4, span=16).float() - 8)


def q4_1(blocks: Tensor) -> Tensor:
    d, m, qs = fields(blocks, d=2, m=2, qs=16)
    return half(d) * unpack(qs, 4, span=16) + half(m)


def _five_bits(qh: Tensor, qs: Tensor) -> Tensor:
    return (unpack(qs, 4, span=16) | unpack(qh, 1) << 4).float()


def q5_0(blocks: Tensor) -> Tensor:
    d, qh, qs = fields(blocks, d=2, qh=4, qs=16)
    return half(d) * (_five_bits(qh, qs) - 16)


def q5_1(blocks: Tensor) -> Tensor:
    d, m, qh, qs = fields(blocks, d=2, m=2, qh=4, qs=16)
    return half(d) * _five_bits(qh, qs) + half(m)


def q8_0(blocks: Tensor) -> Tensor:
    d, qs = fields(blocks, d=2, qs=32)
    return half(d) * qs.view(torch.int8)
