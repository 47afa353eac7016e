"""The lossless rearrangement that lets one SIMD lane, or one GPU thread, follow one row.

In a tile of 16 rows, each field of a row lies beside the same field of the other 15. The field of `width` bytes at
`offset` of row `lane` is at `16 * offset + width * lane`. Fields are 32-bit words, except for a block's odd field.
Rows past the last whole tile of a matrix stay as they are, so tiling never changes the size.
"""

from dataclasses import replace

import torch
from torch import Tensor

from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix

TILE_ROWS = 16


def arrange(matrix: PackedMatrix, tiled: bool) -> PackedMatrix:
    if matrix.layout.tiled == tiled:
        return matrix
    layout, source = matrix.layout, matrix.rows
    result = torch.empty_like(source)
    whole = source.shape[-2] // TILE_ROWS * TILE_ROWS
    result[..., whole:, :] = source[..., whole:, :]
    if whole:
        plain, tiles = (source, result) if tiled else (result, source)
        for in_rows, in_tiles in _fields(layout, plain[..., :whole, :], tiles[..., :whole, :]):
            in_tiles.copy_(in_rows) if tiled else in_rows.copy_(in_tiles)
    return PackedMatrix(replace(layout, tiled=tiled), result, matrix.shared)


def _fields(layout: Layout, plain: Tensor, tiles: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Matching views [..., tile, block, field, lane, byte] of both arrangements."""
    plain = plain.unflatten(-2, (-1, TILE_ROWS))
    tiles = tiles.view(*plain.shape[:-2], -1)
    header, size, odd_start = layout.header_bytes, layout.block.size, layout.block.odd_offset
    odd_stop = odd_start + size % 4
    regions = [
        (0, header, 4, [(0, 4, 4)]),
        (header, layout.row_bytes, size, [(0, odd_start, 4), (odd_start, odd_stop, size % 4), (odd_stop, size, 4)]),
    ]
    views = []
    for begin, end, block_size, spans in regions:
        for start, stop, width in spans:
            if end > begin and stop > start:
                in_rows = plain[..., begin:end].unflatten(-1, (-1, block_size))[..., start:stop]
                blocks = tiles[..., TILE_ROWS * begin : TILE_ROWS * end].unflatten(-1, (-1, TILE_ROWS * block_size))
                in_tiles = blocks[..., TILE_ROWS * start : TILE_ROWS * stop].unflatten(-1, (-1, TILE_ROWS, width))
                views.append((in_rows.unflatten(-1, (-1, width)).movedim(-4, -2), in_tiles))
    return views
