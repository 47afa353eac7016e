"""The IQ1, IQ2 and IQ3 types: each index picks 8 or 4 neighbouring values from a grid."""

import torch
from torch import Tensor

from packweight.formats.gguf.fields import fields, half, shorts, spread, unpack, viewed
from packweight.formats.gguf.grids import grid

__all__ = ["iq1_m", "iq1_s", "iq2_s", "iq2_xs", "iq2_xxs", "iq3_s", "iq3_xxs"]

IQ1_DELTA = 0.125


def _points(name: str, indices: Tensor) -> Tensor:
    return grid(name).to(indices.device, torch.float32)[indices.int()].flatten(1)


def _signs(bits: Tensor) -> Tensor:
    return 1 - 2 * bits.float()


def _even_signs(sevens: Tensor) -> Tensor:
    """Seven bits give eight signs: the last makes the number of negative values even."""
    bits = unpack(sevens, 1, count=7).unflatten(1, (-1, 7))
    return _signs(torch.cat([bits, bits.sum(2, keepdim=True, dtype=bits.dtype) & 1], dim=2).flatten(1))


def _scales_and_signs(words: Tensor) -> tuple[Tensor, Tensor]:
    """One word serves 32 values: four times seven sign bits, then a 4-bit scale."""
    return spread(0.5 + (words >> 28 & 15).float(), 32), _even_signs(unpack(words, 7, count=4))


def iq2_xxs(blocks: Tensor) -> Tensor:
    d, qs = fields(blocks, d=2, qs=64)
    indices, words = (part.flatten(1) for part in qs.unflatten(1, (8, 2, 4)).unbind(2))
    scales, signs = _scales_and_signs(viewed(words, torch.int32))
    return half(d) * scales * 0.25 * _points("iq2_xxs", indices) * signs


def _iq2_scales(d: Tensor, scales: Tensor) -> Tensor:
    return spread(half(d) * (0.5 + unpack(scales, 4).float()) * 0.25, 16)


def iq2_xs(blocks: Tensor) -> Tensor:
    d, qs, scales = fields(blocks, d=2, qs=64, scales=8)
    qs = shorts(qs)
    return _iq2_scales(d, scales) * _points("iq2_xs", qs & 511) * _even_signs(qs >> 9)


def iq2_s(blocks: Tensor) -> Tensor:
    d, qs, signs, qh, scales = fields(blocks, d=2, qs=32, signs=32, qh=8, scales=8)
    return _iq2_scales(d, scales) * _points("iq2_s", qs | unpack(qh, 2).int() << 8) * _signs(unpack(signs, 1))


def iq3_xxs(blocks: Tensor) -> Tensor:
    d, qs, words = fields(blocks, d=2, qs=64, scales_and_signs=32)
    scales, signs = _scales_and_signs(viewed(words, torch.int32))
    return half(d) * scales * 0.5 * _points("iq3_xxs", qs) * signs


def iq3_s(blocks: Tensor) -> Tensor:
    d, qs, qh, signs, scales = fields(blocks, d=2, qs=64, qh=8, signs=32, scales=4)
    scales = spread(half(d) * (1 + 2 * unpack(scales, 4)), 32)
    return scales * _points("iq3_s", qs | unpack(qh, 1).int() << 8) * _signs(unpack(signs, 1))


def iq1_s(blocks: Tensor) -> Tensor:
    d, qs, qh = fields(blocks, d=2, qs=32, qh=16)
    qh = shorts(qh)  # for 32 values: four times three high index bits, a 3-bit scale and the sign of delta
    points = _points("iq1_s", qs | unpack(qh, 3, count=4) << 8)
    return spread(half(d) * (2 * (qh >> 12 & 7) + 1), 32) * (points + spread(IQ1_DELTA * _signs(qh >> 15), 32))


def iq1_m(blocks: Tensor) -> Tensor:
    qs, qh, scales = fields(blocks, qs=32, qh=16, scales=8)
    qh = unpack(qh, 4).int()  # for 8 values: three high index bits and the sign of delta
    scales = shorts(scales)  # four 3-bit scales each, under a nibble of d
    nibbles = (scales >> 12).to(torch.uint8)
    d = half(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)
    points = _points("iq1_s", qs | (qh & 7) << 8)
    return spread(d * (2 * unpack(scales, 3, count=4) + 1), 16) * (points + spread(IQ1_DELTA * _signs(qh >> 3), 8))
