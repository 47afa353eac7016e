"""Between EXL2's bit strings and bit planes.

In both forms, 32 codes of b bits fill b words, so converting only moves bits among the words of a block. Each move is
done for many blocks and outputs at once, and no code is ever unpacked.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from packweight.formats import planar
from packweight.formats.blocks import UINT_WIDTHS

_CHUNK_WORDS = 1 << 16

# From which word, to which word, how far up, and which bits of the target.
Moves = list[tuple[int, int, int, int]]


@functools.cache
def _moves(bits: int, to_planes: bool) -> Moves:
    """Found by packing each bit of a block on its own, and seeing where it lands."""
    alone = torch.zeros(32 * bits, 32, dtype=torch.uint8, device="cpu")
    for position in range(32 * bits):
        alone[position, position // bits] = 1 << position % bits
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for in_string, data in enumerate(planar.pack_codes(alone, bits).tolist()):
        in_planes = int.from_bytes(bytes(data), "little").bit_length() - 1
        source, target = (in_string, in_planes) if to_planes else (in_planes, in_string)
        masks[source // 32, target // 32, target % 32 - source % 32] += 1 << target % 32
    return [(*move, (mask + 2**31) % 2**32 - 2**31) for move, mask in masks.items()]


def _convert(source: Tensor, target: Tensor, runs: Sequence[int], to_planes: bool) -> None:
    """Both are int32 [words, out], with any strides."""
    start, outputs = 0, source.shape[1]
    width = min(outputs, 1024)
    for bits, blocks in zip(UINT_WIDTHS, runs, strict=True):
        stop, height = start + bits * blocks, bits * (_CHUNK_WORDS // width)
        for row in range(start, stop, height):
            for column in range(0, outputs, width):
                chunk = slice(row, min(row + height, stop)), slice(column, column + width)
                target[chunk] = _move_bits(source[chunk], bits, to_planes)
        start = stop


def _move_bits(words: Tensor, bits: int, to_planes: bool) -> Tensor:
    if bits == 8:
        return words
    blocks = words.contiguous().unflatten(0, (-1, bits))
    result = torch.zeros_like(blocks)
    sources, targets = blocks.unbind(1), result.unbind(1)
    for source, target, shift, mask in _moves(bits, to_planes):
        moved = sources[source] << shift if shift >= 0 else sources[source] >> -shift
        targets[target].bitwise_or_(moved.bitwise_and_(mask))
    return result.flatten(0, 1)


def to_planes(q_weight: Tensor, runs: Sequence[int]) -> Tensor:
    """uint8 [out, bytes] from int32 [words, out]. `runs` counts the blocks at each of UINT_WIDTHS."""
    planes = q_weight.new_empty(q_weight.shape[::-1])
    _convert(q_weight, planes.T, runs, to_planes=True)
    return planes.view(torch.uint8)


def from_planes(codes: Tensor, runs: Sequence[int]) -> Tensor:
    """The inverse of to_planes. `codes` may have room to spare."""
    words = sum(bits * blocks for bits, blocks in zip(UINT_WIDTHS, runs, strict=True))
    q_weight = codes.new_empty(words, len(codes), dtype=torch.int32)
    _convert(codes.view(torch.int32).T, q_weight, runs, to_planes=False)
    return q_weight
