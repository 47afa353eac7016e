"""Finds the blocks of one matrix on the CPU. The searches themselves are native: see csrc/encoders."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats.blocks import GGUF_BLOCKS
from packweight.formats.feedback import Moments
from packweight.formats.gguf.grids import GRID_NAMES, grid
from packweight.native import native_module

WRITABLE_TYPES = tuple(name for name in GGUF_BLOCKS if name not in ("iq1_s", "iq1_m", "nvfp4", "q1_0", "q2_0"))

# The native search feeds errors back within this many columns, and rounds this many of a lattice type at once.
_PANEL, _LATTICE_STEP = 256, 8

# Relative to the largest. A column that calibration never saw active must still decode to something sensible.
_LEAST_IMPORTANCE = 1e-12


def nearest_blocks(name: str, values: Tensor, weights: Tensor, **feedback: np.ndarray) -> Tensor:
    """uint8 rows with the least squared error, weighted by column."""
    block = GGUF_BLOCKS[name]
    rows = np.empty((len(values), values.shape[1] // block.values * block.size), np.uint8)
    native_module("_encoders").encode_blocks(name, _floats(values), _floats(weights), _lattice(name), rows, **feedback)
    return torch.from_numpy(rows)


def column_weights(importance: Tensor) -> Tensor:
    """Positive and at most 1, so that the search's sums neither vanish nor overflow."""
    return (importance / importance.amax(-1, keepdim=True)).nan_to_num(1.0).clamp(min=_LEAST_IMPORTANCE).float()


def calibrated_blocks(name: str, weight: Tensor, moments: Moments) -> Tensor:
    """uint8 rows that best preserve the layer's output on inputs with these moments."""
    block, panels = GGUF_BLOCKS[name], []

    def round_panel(values: Tensor, spread: Tensor, costs: Tensor) -> Tensor:
        columns, missing = len(spread), _PANEL - len(spread)
        rounded = values.new_empty(len(values), _PANEL)
        arrays = {"spread": _floats(F.pad(spread, (0, missing, 0, missing))), "rounded": rounded.numpy()}
        weights = column_weights(F.pad(costs, (0, missing)))
        rows = nearest_blocks(name, F.pad(values, (0, missing)) if missing else values, weights, **arrays)
        panels.append(rows[:, : columns // block.values * block.size])
        return rounded[:, :columns]

    step = _LATTICE_STEP if name in GRID_NAMES else 1
    feedback = moments.feedback(_PANEL)
    feedback.round_panels(weight.detach().cpu(), _PANEL, step, round_panel)
    return torch.cat([panels[place] for place in feedback.order[::_PANEL].argsort().tolist()], dim=1)


def _floats(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


@functools.cache
def _lattice(name: str) -> np.ndarray:
    """The type's grid as [dimensions, points], so that the search reads one coordinate of many points at once."""
    return _floats(grid(name).T) if name in GRID_NAMES else np.empty((0, 0), np.float32)
