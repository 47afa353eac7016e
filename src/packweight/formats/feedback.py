"""Error feedback in the manner of GPTQ (arXiv 2210.17323), for any format.

Columns are rounded from left to right. Each one's error is passed on to the columns not yet rounded, in the way that
best preserves the layer's output on its calibration inputs. A format only supplies the rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from packweight.errors import PackweightError

DAMPING = 0.02
_DAMPING_TRIES = 4
_BATCH_ROWS = 4096

# Given some columns and their values [out, n], records their codes and returns what those decode to.
Round = Callable[[slice, Tensor], Tensor]
# Given a group's columns and their values [out, n] as corrected so far, fixes the group's scales.
StartGroup = Callable[[slice, Tensor], Round]


@dataclass(frozen=True, eq=False)
class Moments:
    """X^T X of a layer's inputs X, at any scale. Whoever gathers it batch by batch need not keep the inputs."""

    matrix: Tensor


# One for the layer, or one for each expert.
Calibration = Tensor | Moments | Sequence[Tensor | Moments | None] | None


def expert_moments(calibration: Calibration, shape: Sequence[int]) -> Callable[[int], Tensor | None]:
    """Checks a `calibration=` option against a weight's shape. The result gives each expert's float32 X^T X."""
    experts, columns = (shape[0] if len(shape) == 3 else 1), shape[-1]
    if not isinstance(calibration, list | tuple):
        common = _moments(calibration, columns)
        return lambda _: common
    if len(shape) != 3 or len(calibration) != experts:
        raise PackweightError(
            f"a list of {len(calibration)} calibrations does not fit a weight of shape {list(shape)}; "
            "pass one tensor of inputs, or one for each expert"
        )
    return lambda expert: _moments(calibration[expert], columns)


def _moments(source: object, columns: int) -> Tensor | None:
    if source is None:
        return None
    if isinstance(source, Moments) and source.matrix.shape == (columns, columns):
        matrix = source.matrix.detach().float().cpu()
    elif isinstance(source, Tensor) and source.shape[-1:] == (columns,) and source.numel():
        matrix = torch.zeros(columns, columns, dtype=torch.float32, device="cpu")
        for batch in source.detach().reshape(-1, columns).split(_BATCH_ROWS):
            inputs = batch.float().cpu()
            matrix.addmm_(inputs.T, inputs)
    else:
        found = list(source.shape) if isinstance(source, Tensor) else type(source).__name__
        raise PackweightError(f"calibration must be the layer's inputs, of shape [n, {columns}], not {found}")
    if not matrix.diagonal().isfinite().all():
        raise PackweightError("the calibration inputs hold NaN or infinity; gather them again in float32")
    return matrix


class Feedback:
    """The feedback of one layer. `moments` is X^T X, with the inputs in the order and basis that the format stores."""

    def __init__(self, moments: Tensor, damping: float = DAMPING) -> None:
        # The upper Cholesky factor of the inverse is the inverse of the factor taken from the other end.
        reversed_moments = moments.flip(0, 1) / moments.diagonal().mean().clamp(min=torch.finfo(moments.dtype).tiny)
        for attempt in range(_DAMPING_TRIES):
            reversed_moments.diagonal().add_(damping * 10**attempt)
            lower, failure = torch.linalg.cholesky_ex(reversed_moments)
            if not failure:
                break
        else:
            raise PackweightError("the calibration statistics are not those of any inputs; gather them again")
        del reversed_moments
        identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
        self._factor = torch.linalg.solve_triangular(lower, identity, upper=False, out=identity).flip(0, 1)
        # What a squared error in each column costs, once later columns have made up for what they can.
        self.importance = self._factor.diagonal() ** -2

    def round(self, weight: Tensor, group_starts: Sequence[int], start_group: StartGroup, width: int = 1) -> None:
        """Rounds `weight` [out, in], `width` columns at a time, in groups that begin at `group_starts`."""
        # A row of `work` holds a column's corrected values until it is rounded, and its scaled error afterwards.
        work, factor = weight.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True), self._factor

        def sweep(edges: Sequence[int], visit: Callable[[slice], None]) -> None:
            """Halving makes nearly all of the arithmetic a few large matrix products."""
            if len(edges) == 2:
                visit(slice(*edges))
                return
            half = len(edges) // 2
            done, rest = slice(edges[0], edges[half]), slice(edges[half], edges[-1])
            sweep(edges[: half + 1], visit)
            work[rest].addmm_(factor[done, rest].T, work[done], alpha=-1)
            sweep(edges[half:], visit)

        def round_group(group: slice) -> None:
            round_columns = start_group(group, work[group].T)

            def round_step(step: slice) -> None:
                error = work[step].sub_(round_columns(step, work[step].T).T)
                if width == 1:
                    error /= factor[step, step]
                else:
                    error.copy_(torch.linalg.solve_triangular(factor[step, step].T, error, upper=False))

            sweep([*range(group.start, group.stop, width), group.stop], round_step)

        sweep([*group_starts, len(work)], round_group)
