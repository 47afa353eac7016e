"""The 4-bit types whose codes pick one of 16 unevenly spaced levels."""

import torch
from torch import Tensor

from packweight.formats.gguf.fields import fields, half, spread, unpack

__all__ = ["iq4_nl", "iq4_xs", "mxfp4", "nvfp4"]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the E2M1 values, so that they are integers. The scales are halved to match.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _levels(levels: tuple[int, ...], qs: Tensor, span: int) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=qs.device)[unpack(qs, 4, span).int()]


def iq4_nl(blocks: Tensor) -> Tensor:
    d, qs = fields(blocks, d=2, qs=16)
    return half(d) * _levels(IQ4_LEVELS, qs, span=16)


def iq4_xs(blocks: Tensor) -> Tensor:
    d, scales_h, scales_l, qs = fields(blocks, d=2, scales_h=2, scales_l=4, qs=128)
    scales = (unpack(scales_l, 4) | unpack(scales_h, 2) << 4).float() - 32
    return spread(half(d) * scales, 32) * _levels(IQ4_LEVELS, qs, span=16)


def mxfp4(blocks: Tensor) -> Tensor:
    e, qs = fields(blocks, e=1, qs=16)
    e = e.int()
    # 2^(e - 128), whose two smallest values are subnormal.
    scale = torch.where(e < 2, (e + 1) << 21, (e - 1) << 23).view(torch.float32)
    return scale * _levels(FP4_LEVELS, qs, span=16)


def nvfp4(blocks: Tensor, divisors: Tensor | float = 1.0) -> Tensor:
    d, qs = fields(blocks, d=4, qs=32)
    # Unsigned E4M3, whose NaN counts as zero.
    exponent, mantissa = (d >> 3 & 15).int(), d & 7
    steps = torch.where(exponent == 0, 2 * mantissa, (mantissa + 8).int() << exponent)
    scales = torch.where(d == 0x7F, 0, steps).float() * 2**-11
    return spread(scales / divisors, 16) * _levels(FP4_LEVELS, qs, span=8)
