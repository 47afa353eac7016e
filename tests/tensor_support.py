"""Random packed weights beside their values from the reference decoder."""

import math

import torch

from packweight.formats.decode import decode
from packweight.formats.synthetic import random_matrix
from packweight.tensor import PackedTensor

KINDS = ["q4_k", "q8_0", "nf4", "int4", "higgs4_p2", "exl2", "q4_k+exl2"]


def random_weight(kind, shape=(40, 256), *, viewed_as=None, tiled=True, seed=0):
    """A packed weight and its dense values. In "a+b", half of the rows are of each kind."""
    kinds = kind.split("+")
    part_shape = (*shape[:-2], shape[-2] // len(kinds), shape[-1])
    parts = [random_matrix(name, part_shape, seed) for name in kinds]
    dense = torch.cat([_decode(part) for part in parts], dim=-2)
    if viewed_as:
        dense = dense.flatten()[: math.prod(viewed_as)].view(viewed_as)
    weight = PackedTensor(parts, viewed_as)
    return weight.tiled() if tiled else weight, dense


def _decode(part):
    if len(part.shape) == 2:
        return decode(part)
    return torch.stack([decode(part.expert(index)) for index in range(part.shape[0])])


def assert_holds(weight, dense):
    assert isinstance(weight, PackedTensor)
    torch.testing.assert_close(weight.dequantize(torch.float32), dense, rtol=1e-5, atol=1e-5)
