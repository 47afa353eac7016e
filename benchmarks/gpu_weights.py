"""Synthetic weights, and stock models around them. They are made on the device, since a CPU would take minutes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import packweight as pw
from packweight.formats.synthetic import random_matrix
from packweight.formats.tiling import TILE_ROWS, arrange
from packweight.models.assemble import build_model, build_skeleton

DENSE = "bfloat16"
_DISTINCT_TILES = 8


def make_weight(kind: str, shape: tuple[int, ...], device: str) -> Tensor:
    """A matrix, or a stack of them."""
    if kind == DENSE:
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)
    pool = arrange(random_matrix(kind, (_DISTINCT_TILES * TILE_ROWS, shape[-1])), tiled=True)
    picks = torch.randint(_DISTINCT_TILES, (math.prod(shape[:-1]) // TILE_ROWS,), device=device)
    rows = pool.rows.to(device).view(_DISTINCT_TILES, -1)[picks].view(*shape[:-1], -1)
    shared = None if pool.shared is None else pool.shared.to(device).repeat(*shape[:-2], 1)
    return pw.PackedTensor([replace(pool, rows=rows, shared=shared)], dtype=torch.bfloat16)


def make_model(config: Any, kind: str, device: str) -> Any:
    """Routers stay dense, as in real files."""

    def weight(name: str, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        return make_weight(DENSE if name.endswith(".gate.weight") else kind, tuple(shape), device)

    state = ((name, weight(name, each.shape)) for name, each in build_skeleton(config).named_parameters())
    return build_model(config, state, torch.bfloat16, device)
