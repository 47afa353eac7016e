"""Finds the blocks of one matrix on the CPU. The searches themselves are native: see csrc/encoders."""

import functools

import numpy as np
import torch
from torch import Tensor

from packweight.formats.blocks import GGUF_BLOCKS
from packweight.formats.feedback import Feedback, Round
from packweight.formats.gguf import decode_blocks
from packweight.formats.gguf.grids import GRID_NAMES, grid
from packweight.formats.gguf.lookup import FP4_LEVELS, IQ4_LEVELS
from packweight.native import native_module

# In the types that round each value alone, value = step * level + offset.
_LEVELS = {
    "q2_k": range(4),
    "q3_k": range(-4, 4),
    "q4_0": range(-8, 8),
    "q5_0": range(-16, 16),
    "q6_k": range(-32, 32),
    "q8_0": range(-127, 128),
    "mxfp4": sorted(set(FP4_LEVELS)),
    **dict.fromkeys(("q4_1", "q4_k"), range(16)),
    **dict.fromkeys(("q5_1", "q5_k"), range(32)),
    **dict.fromkeys(("iq4_nl", "iq4_xs"), IQ4_LEVELS),
    **dict.fromkeys(("tq1_0", "tq2_0"), range(-1, 2)),
}
WRITABLE_TYPES = tuple(name for name in GGUF_BLOCKS if name in _LEVELS or name.startswith(("iq2", "iq3")))

_SCALE_SPAN = 16  # the native search reports a step and an offset for this many values

# Relative to the largest. A column that calibration never saw active must still decode to something sensible.
_LEAST_IMPORTANCE = 1e-12


def nearest_blocks(
    name: str, values: Tensor, weights: Tensor, targets: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """uint8 rows with the least squared error, weighted by column.

    With `targets`, only the scales are fitted to `values`. `scales` [rows, spans, 2] receives steps and offsets.
    """
    block = GGUF_BLOCKS[name]
    rows = np.empty((len(values), values.shape[1] // block.values * block.size), np.uint8)
    native_module("_encoders").encode_blocks(
        name,
        _floats(values),
        _floats(weights),
        _lattice(name),
        rows,
        targets=None if targets is None else _floats(targets),
        scales=None if scales is None else scales.numpy(),
    )
    return torch.from_numpy(rows)


def column_weights(importance: Tensor) -> Tensor:
    """Positive and at most 1, so that the search's sums neither vanish nor overflow."""
    return (importance / importance.amax(-1, keepdim=True)).nan_to_num(1.0).clamp(min=_LEAST_IMPORTANCE).float()


def calibrated_blocks(name: str, weight: Tensor, moments: Tensor) -> Tensor:
    """uint8 rows that best preserve the layer's output on inputs X, given X^T X."""
    weight = weight.detach().to("cpu", torch.float32)
    feedback, starts = Feedback(moments), range(0, weight.shape[1], GGUF_BLOCKS[name].values)
    if name in GRID_NAMES:
        return _round_by_block(name, weight, feedback, starts, column_weights(moments.diagonal()))
    return _round_by_column(name, weight, feedback, starts)


def _round_by_column(name: str, weight: Tensor, feedback: Feedback, starts: range) -> Tensor:
    weights, levels = column_weights(feedback.importance), weight.new_tensor(_LEVELS[name])
    borders = (levels[1:] + levels[:-1]) / 2
    fitted, rounded = weight.new_empty(weight.shape[::-1]).T, weight.new_empty(weight.shape[::-1]).T

    def start_block(block: slice, values: Tensor) -> Round:
        fitted[:, block] = values
        scales = weight.new_empty(len(weight), starts.step // _SCALE_SPAN, 2)
        nearest_blocks(name, values, weights[block], scales=scales)
        spans = scales.permute(1, 2, 0).contiguous()[..., None]

        def round_column(column: slice, values: Tensor) -> Tensor:
            step, offset = spans[(column.start - block.start) // _SCALE_SPAN]
            rounded[:, column] = step * levels[torch.bucketize((values - offset) / step, borders)] + offset
            return rounded[:, column]

        return round_column

    feedback.round(weight, starts, start_block)
    # The search is deterministic, so it finds the same scales again, and each target is exactly one of their levels.
    return nearest_blocks(name, fitted, weights, targets=rounded)


def _round_by_block(name: str, weight: Tensor, feedback: Feedback, starts: range, weights: Tensor) -> Tensor:
    """A lattice type picks its points and scales together, so errors are passed on a whole block at a time."""
    blocks = []

    def round_block(block: slice, values: Tensor) -> Tensor:
        blocks.append(nearest_blocks(name, values, weights[block]))
        return decode_blocks(name, blocks[-1])

    feedback.round(weight, starts, lambda block, values: round_block, width=starts.step)
    return torch.cat(blocks, dim=1)


def _floats(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


@functools.cache
def _lattice(name: str) -> np.ndarray:
    """The type's grid as [dimensions, points], so that the search reads one coordinate of many points at once."""
    return _floats(grid(name).T) if name in GRID_NAMES else np.empty((0, 0), np.float32)
