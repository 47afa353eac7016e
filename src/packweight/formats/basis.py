"""Between a layer's inputs and the columns that a format stores: order, padding and Hadamard rotation."""

import functools

import torch
from torch import Tensor

from packweight.formats.matrix import PackedMatrix

_LARGEST_FACTOR = 64


@functools.cache
def _sylvester(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(matrix) < size:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        return matrix


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiplies each run of `size` float32 values by H / sqrt(size), which is its own inverse."""
    result, done = x, 1
    while done < size:  # H is a Kronecker product of small Hadamard matrices
        factor = min(size // done, _LARGEST_FACTOR)
        hadamard = _sylvester(factor, x.device)
        result = result.reshape(-1, factor) @ hadamard if done == 1 else hadamard @ result.reshape(-1, factor, done)
        done *= factor
    return result.reshape(x.shape) * size**-0.5


def from_stored(values: Tensor, matrix: PackedMatrix) -> Tensor:
    """Turns stored float32 rows [..., stored_columns] into the layer's weight [..., columns]."""
    layout = matrix.layout
    if layout.rotation:
        values = rotate(values, layout.rotation)
    values = values[..., : layout.columns]
    if layout.ordered:
        values = torch.zeros_like(values).index_copy_(-1, matrix.section("order").long(), values)
    return values
