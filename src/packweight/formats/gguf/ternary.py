"""The ternary types: each value is -d, 0 or d."""

import torch
from torch import Tensor

from packweight.formats.gguf.fields import fields, half, unpack

__all__ = ["tq1_0", "tq2_0"]


def _digits(data: Tensor, count: int) -> Tensor:
    """A byte is a base-3 fraction of 256. Multiplying by 3 with overflow drops its leading digit."""
    return torch.cat([(data.int() * 3**place & 255) * 3 >> 8 for place in range(count)], dim=1)


def tq1_0(blocks: Tensor) -> Tensor:
    qs_wide, qs_narrow, qh, d = fields(blocks, qs_wide=32, qs_narrow=16, qh=4, d=2)
    return half(d) * (torch.cat([_digits(qs_wide, 5), _digits(qs_narrow, 5), _digits(qh, 4)], dim=1) - 1)


def tq2_0(blocks: Tensor) -> Tensor:
    qs, d = fields(blocks, qs=64, d=2)
    return half(d) * (unpack(qs, 2, span=32).float() - 1)
