"""Between planar 4-bit blocks and the order of bitsandbytes and ChatGLM: code 2c in byte c's high nibble, 2c+1 low."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# A CPU works through pieces that stay in its cache. An accelerator wants few launches.
_CPU_PIECE = 1 << 18
_ACCELERATOR_PIECE = 1 << 25
_HALF_BLOCK_BYTES = 8


def pieces(count: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices of `count` rows of `width` values, each small enough for its temporaries not to matter."""
    step = max(1, (_CPU_PIECE if device.type == "cpu" else _ACCELERATOR_PIECE) // width)
    return (slice(start, start + step) for start in range(0, count, step))


def to_planar(data: Tensor) -> Tensor:
    """uint8 [..., 16n]. Planar byte j of a block holds code j in its low nibble and code j + 16 in its high one."""
    return _by_blocks(_pairs_to_planes, data)


def from_planar(data: Tensor) -> Tensor:
    return _by_blocks(_planes_to_pairs, data)


def _by_blocks(convert: Callable[[Tensor], Tensor], data: Tensor) -> Tensor:
    blocks = data.reshape(-1, 2 * _HALF_BLOCK_BYTES)
    result = torch.empty_like(blocks)
    for piece in pieces(len(blocks), 2 * _HALF_BLOCK_BYTES, data.device):
        result[piece] = convert(blocks[piece].clone())  # a copy is aligned for wider views
    return result.view(data.shape)


# Eight bytes move as one int64, and two bytes interleave as one int16: torch is slow on short rows of bytes.
def _pairs_to_planes(blocks: Tensor) -> Tensor:
    first, second = blocks.view(torch.int64).t().reshape(-1).view(torch.uint8).chunk(2)
    even, odd = first >> 4 | second & 0xF0, first & 0x0F | second << 4
    return (even.short() | odd.short() << 8).view(torch.uint8).view(blocks.shape)


def _planes_to_pairs(blocks: Tensor) -> Tensor:
    neighbours = blocks.view(torch.int16).flatten()
    even, odd = neighbours.to(torch.uint8), (neighbours >> 8).to(torch.uint8)
    halves = even << 4 | odd & 0x0F, even & 0xF0 | odd >> 4
    return torch.stack([half.view(torch.int64) for half in halves], dim=-1).view(torch.uint8)
