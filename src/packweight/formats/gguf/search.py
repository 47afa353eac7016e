"""Finds the blocks of one matrix on the CPU. The searches themselves are native: see csrc/encoders."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from packweight.formats.blocks import GGUF_BLOCKS
from packweight.formats.feedback import Feedback, Moments, Round
from packweight.formats.gguf import decode_blocks
from packweight.formats.gguf.grids import GRID_NAMES, grid
from packweight.formats.gguf.lookup import FP4_LEVELS, IQ4_LEVELS
from packweight.native import native_module

# In the types that round each value alone, value = step * level + offset.
_LEVELS: dict[str, Sequence[float]] = {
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


def calibrated_blocks(name: str, weight: Tensor, moments: Moments) -> Tensor:
    """uint8 rows that best preserve the layer's output on inputs with these moments."""
    weight = weight.detach().cpu()
    feedback, starts = moments.feedback(), range(0, weight.shape[1], GGUF_BLOCKS[name].values)
    if name in GRID_NAMES:
        return _round_by_block(name, weight, feedback, starts, column_weights(moments.diagonal()))
    return _round_by_column(name, weight, feedback, starts)


def _round_by_column(name: str, weight: Tensor, feedback: Feedback, starts: range) -> Tensor:
    weights, nearest_level = column_weights(feedback.importance), _level_finder(_LEVELS[name])
    blocks = []

    def start_block(block: slice, values: Tensor) -> Round:
        fitted, rounded = values.clone(memory_format=torch.contiguous_format), []
        scales = values.new_empty(len(weight), starts.step // _SCALE_SPAN, 2)
        nearest_blocks(name, fitted, weights[block], scales=scales)
        spans = [tuple(span) for span in scales.permute(1, 2, 0).contiguous()[..., None]]

        def round_column(column: slice, values: Tensor) -> Tensor:
            step, offset = spans[(column.start - block.start) // _SCALE_SPAN]
            rounded.append(nearest_level((values - offset).div_(step).nan_to_num_()).mul_(step).add_(offset))
            if column.stop == block.stop:
                # The search finds the same scales again, and each target is exactly one of their levels.
                blocks.append(nearest_blocks(name, fitted, weights[block], targets=torch.stack(rounded)[..., 0].T))
            return rounded[-1]

        return round_column

    feedback.round(weight, starts, start_block)
    return torch.cat(blocks, dim=1)


def _level_finder(levels: Sequence[float]) -> Callable[[Tensor], Tensor]:
    """A function that gives the nearest level to each value, and may overwrite the values."""
    if isinstance(levels, range):
        return lambda values: values.round_().clamp_(levels[0], levels[-1])
    # Levels are multiples of a half, so the borders between them are multiples of a quarter.
    points = torch.tensor(levels, dtype=torch.float32, device="cpu")
    cells = torch.arange(4 * levels[0], 4 * levels[-1] + 1, dtype=torch.float32, device="cpu")
    table = points[torch.bucketize((cells + 0.5) / 4, (points[1:] + points[:-1]) / 2)]
    return lambda values: table.take(values.clamp_(levels[0], levels[-1]).sub_(levels[0]).mul_(4).long())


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
