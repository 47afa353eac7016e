"""The kernels in pure torch, for any device. They decode a bounded number of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from packweight.formats.decode import decode
from packweight.formats.matrix import PackedMatrix
from packweight.formats.tiling import TILE_ROWS, arrange

__all__ = ["arrange", "dequantize", "gather", "grouped_linear", "linear"]

CHUNK_VALUES = 1 << 22


def _decoded_chunks(matrix: PackedMatrix) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, CHUNK_VALUES // matrix.layout.stored_columns // TILE_ROWS) * TILE_ROWS
    for start in range(0, len(matrix.rows), step):
        rows = slice(start, start + step)
        yield rows, decode(PackedMatrix(matrix.layout, matrix.rows[rows], matrix.shared))


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    result = matrix.rows.new_empty(matrix.shape, dtype=dtype)
    if result.dim() == 3:
        for expert in range(len(result)):
            result[expert] = dequantize(matrix.expert(expert), dtype)
    else:
        with torch.autocast(result.device.type, enabled=False):  # a rotation is a product
            for rows, weight in _decoded_chunks(matrix):
                result[rows] = weight
    return result


def gather(matrix: PackedMatrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    tiles, position = (ids // TILE_ROWS).unique(return_inverse=True)
    wanted = (tiles[:, None] * TILE_ROWS + torch.arange(TILE_ROWS, device=ids.device)).flatten()
    wanted = wanted[wanted < len(matrix.rows)]
    plain = arrange(PackedMatrix(matrix.layout, matrix.rows[wanted], matrix.shared), tiled=False)
    rows = plain.rows[position * TILE_ROWS + ids % TILE_ROWS]
    return dequantize(PackedMatrix(plain.layout, rows, matrix.shared), dtype)


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, transposed: bool) -> Tensor:
    inputs = x.float()
    result = inputs.new_zeros(len(x), matrix.shape[-1 if transposed else -2])
    with torch.autocast(x.device.type, enabled=False):
        for rows, weight in _decoded_chunks(matrix):
            if transposed:
                result.addmm_(inputs[:, rows], weight)
            else:
                result[:, rows] = inputs @ weight.T
    return (result if bias is None else result + bias).to(x.dtype)


def grouped_linear(x: Tensor, matrix: PackedMatrix, m_sizes: Tensor, transposed: bool) -> Tensor:
    result = x.new_zeros(len(x), matrix.shape[-1 if transposed else -2])
    start = 0
    for expert, count in enumerate(m_sizes.tolist()):
        if count > 0:
            result[start : start + count] = linear(x[start : start + count], matrix.expert(expert), None, transposed)
            start += count
    return result
