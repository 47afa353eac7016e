"""Codes as EXL2, GPTQ and compressed-tensors store them: code i starts at bit i * b of a string of int32 words.

The strings run down the columns of a tensor [words, out]. As in bit planes, 32 codes of b bits fill b words, so
converting only moves bits among the words of a block. Each move is done for many blocks and outputs at once.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats import nibbles, planar
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.layout import ceil_div

_CHUNK_WORDS = 1 << 16

# From which word, to which word, how far up, and which bits of the target.
Moves = list[tuple[int, int, int, int]]


def unpack(words: Tensor, bits: int, starts: Tensor) -> Tensor:
    """uint8 [codes, out]: the codes that start at these bits."""
    words, codes = words.contiguous(), words.new_empty(len(starts), words.shape[1], dtype=torch.uint8)
    for piece in nibbles.pieces(len(starts), words.shape[1], words.device):
        index, shift = starts[piece] // 32, (starts[piece, None] % 32).int()
        fields = words.index_select(0, index) >> shift
        if 32 % bits:  # a code may go on in the next word
            low_bits = (32 - shift).clamp_(max=bits)
            following = words.index_select(0, (index + 1).clamp_(max=len(words) - 1))
            fields = fields & (1 << low_bits) - 1 | following << low_bits
        codes[piece] = fields.bitwise_and_(2**bits - 1)
    return codes


def unpack_all(words: Tensor, bits: int, count: int) -> Tensor:
    return unpack(words, bits, bits * torch.arange(count, device=words.device))


def pack(codes: Tensor, bits: int) -> Tensor:
    """int32 [words, out] from uint8 [codes, out]. The last word is filled with zeros."""
    blocks = F.pad(codes, (0, 0, 0, -len(codes) % 32)).unflatten(0, (-1, 32))
    words = codes.new_zeros(len(blocks), bits, codes.shape[1], dtype=torch.int32)
    for piece in nibbles.pieces(len(blocks), 4 * codes.shape[1], codes.device):
        for place, field in enumerate(blocks[piece].unbind(1)):
            word, shift = divmod(place * bits, 32)
            words[piece, word].bitwise_or_(field.int() << shift)
            if shift + bits > 32:
                words[piece, word + 1].bitwise_or_(field >> 32 - shift)
    return words.flatten(0, 1)[: ceil_div(len(codes) * bits, 32)]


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
