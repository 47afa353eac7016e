"""PackedTensor, the only Tensor subclass, and the operations that it supports."""

from typing import Any

import torch
from torch import Tensor

from packweight import kernels
from packweight.formats.encode import encode
from packweight.tensor.packed import PackedTensor

__all__ = ["PackedTensor", "grouped_linear", "quantize"]


def quantize(tensor: Tensor, format: str, **options: Any) -> PackedTensor:
    return PackedTensor([encode(tensor.detach(), format, **options)], tensor.shape, tensor.dtype).tiled()


def grouped_linear(x: Tensor, weight: PackedTensor, m_sizes: Tensor) -> Tensor:
    return torch.cat([kernels.grouped_linear(x, part, m_sizes) for part in weight.parts], dim=-1)
