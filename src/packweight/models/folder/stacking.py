"""Joins stored matrices into stacks of experts and fused projections, packed if they are."""

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import bnb
from packweight.tensor import PackedTensor


def stack_experts(experts: list[Tensor]) -> Tensor:
    if len(shapes := {tuple(expert.shape) for expert in experts}) > 1:
        raise PackweightError(f"it and the other experts differ in shape: {sorted(shapes)}")
    matrices = [each.parts[0] for each in experts if isinstance(each, PackedTensor) and each.format in bnb.TABLES]
    if len(matrices) == len(experts):
        shape = experts[0].shape
        alike = all(matrix.layout == matrices[0].layout and matrix.shape == shape for matrix in matrices)
        if not alike and (stack := bnb.stack(matrices, shape)):
            return PackedTensor([stack], (len(experts), *shape), experts[0].dtype)
    return torch.stack(experts)


def join_projections(pieces: list[Tensor], dim: int) -> Tensor:
    shapes = [tuple(piece.shape) for piece in pieces]
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1 or len(shapes[0]) <= dim:
        raise PackweightError(f"it cannot be joined with its neighbours, as their shapes are {shapes}")
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
