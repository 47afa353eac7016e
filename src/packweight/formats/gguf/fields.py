"""Reading the fields of blocks. Every tensor here is [blocks, count]."""

import torch
from torch import Tensor


def fields(blocks: Tensor, **sizes: int) -> list[Tensor]:
    """Splits blocks into fields of these numbers of bytes. The keywords only document the format."""
    return list(blocks.split(list(sizes.values()), dim=1))


def viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a wider type. The copy aligns them."""
    return data.flatten().clone().view(dtype).view(len(data), data.shape[1] // dtype.itemsize)


def half(data: Tensor) -> Tensor:
    return viewed(data, torch.float16).float()


def shorts(data: Tensor) -> Tensor:
    """Unsigned 16-bit integers, as int32."""
    return viewed(data, torch.int16).int() & 0xFFFF


def unpack(data: Tensor, bits: int, span: int = 1, count: int = 0) -> Tensor:
    """The lowest `count` fields of `bits` bits of each element; by default, all that a byte holds.

    Each run of `span` elements gives their lowest fields first, then their next ones, and so on.
    """
    shifts = bits * torch.arange(count or 8 // bits, dtype=data.dtype, device=data.device)
    return (data.unflatten(1, (-1, 1, span)) >> shifts[:, None]).flatten(1) & (2**bits - 1)


def spread(scales: Tensor, values: int) -> Tensor:
    """Repeats each scale for the values that it covers."""
    return scales[..., None].expand(-1, -1, values).flatten(1)
