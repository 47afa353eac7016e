"""Error feedback in the manner of GPTQ (arXiv 2210.17323), for any format.

Columns are rounded from left to right. Each one's error is passed on to the columns not yet rounded, in the way that
best preserves the layer's output on its calibration inputs. A format only supplies the rounding.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.basis import rotate

DAMPING = 0.02  # of the diagonal's mean
_OUTLIER = 100  # larger entries than this many medians count no more for that mean
_DAMPING_TRIES = 4
_BATCH_ROWS = 4096
_PANEL_COLUMNS = 128
# Each column takes a few calls however long it is, so many rows are rounded at once.
_FEEDBACK_ROWS = 8192

# Given some columns and their values [out, n], records their codes and returns what those decode to.
Round = Callable[[slice, Tensor], Tensor]
# Given a group's columns and their values [out, n] as corrected so far, fixes the group's scales.
StartGroup = Callable[[slice, Tensor], Round]
# Given a panel's values [out, n] as corrected so far, its spread [n, n] and the cost [n] of a squared miss in each
# column, rounds it and returns the result. See `Panel` in csrc/encoders/panel.h for the spread.
RoundPanel = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Moments:
    """X^T X of a layer's inputs X, at any scale. Whoever gathers it batch by batch need not keep the inputs."""

    # The whole matrix, or the squares along its diagonal: errors then stay within each span of inputs.
    matrix: Tensor | Sequence[Tensor]
    # The diagonal grows by this share, since few samples show correlations that are not there.
    shrinkage: float = 0.0
    # Layers that share an input share its factorisation too.
    _feedbacks: dict[tuple[int, int], "Feedback"] = field(default_factory=dict, init=False, repr=False)

    @property
    def spans(self) -> list[Tensor]:
        return [self.matrix] if isinstance(self.matrix, Tensor) else list(self.matrix)

    def diagonal(self) -> Tensor:
        return torch.cat([span.detach().diagonal() for span in self.spans]).float().cpu()

    def feedback(self, unit: int, rotation: int = 0) -> "Feedback":
        """For a format that can round runs of `unit` columns in any order, and that may pad and rotate its inputs.

        The largest inputs go first, while there are many others to make up for their errors.
        """
        if (unit, rotation) not in self._feedbacks:
            spans = [span.detach().to("cpu", torch.float32, copy=True) for span in self.spans]
            for span in spans:
                span.diagonal().mul_(1 + self.shrinkage)
            if rotation:
                if any(len(span) % rotation for span in spans[:-1]):
                    spans = [torch.block_diag(*spans)]
                spans = [F.pad(span, (0, -len(span) % rotation) * 2) for span in spans]
                spans = [rotate(rotate(span, rotation).T, rotation) for span in spans]
            self._feedbacks[unit, rotation] = Feedback(spans, _largest_first(Moments(spans).diagonal(), unit))
        return self._feedbacks[unit, rotation]


def _largest_first(sizes: Tensor, unit: int) -> Tensor:
    """The columns, in runs of `unit`. An incomplete run stays at the end."""
    columns, whole = torch.arange(len(sizes), device="cpu"), len(sizes) // unit * unit
    runs = sizes[:whole].view(-1, unit).sum(dim=1).argsort(descending=True, stable=True)
    return torch.cat([columns[:whole].view(-1, unit)[runs].flatten(), columns[whole:]])


# One for the layer, or one for each expert.
Calibration = Tensor | Moments | Sequence[Tensor | Moments | None] | None


def expert_moments(calibration: Calibration, shape: Sequence[int]) -> Callable[[int], Moments | None]:
    """Checks a `calibration=` option against a weight's shape. The result gives each expert's moments."""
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


def row_runs(calibration: Calibration, shape: Sequence[int], plain_rows: int) -> Iterator[tuple[slice, Moments | None]]:
    """The rows of all experts in runs to be rounded together: `plain_rows` of one expert where there are no moments."""
    moments_of, rows = expert_moments(calibration, shape), math.prod(shape[:-1])
    alike = shape[-2] if calibration is None or isinstance(calibration, list | tuple) else rows
    for first in range(0, rows, max(alike, 1)):
        moments = moments_of(first // shape[-2])
        step = plain_rows if moments is None else _FEEDBACK_ROWS
        for start in range(first, first + alike, step):
            yield slice(start, min(start + step, first + alike)), moments


def _moments(source: object, columns: int) -> Moments | None:
    if source is None:
        return None
    if isinstance(source, Moments) and _covers(source.spans, columns):
        moments = source
    elif isinstance(source, Tensor) and source.shape[-1:] == (columns,) and source.numel():
        matrix = torch.zeros(columns, columns, dtype=torch.float32, device="cpu")
        for batch in source.detach().reshape(-1, columns).split(_BATCH_ROWS):
            inputs = batch.float().cpu()
            matrix.addmm_(inputs.T, inputs)
        moments = Moments(matrix)
    else:
        found = list(source.shape) if isinstance(source, Tensor) else type(source).__name__
        raise PackweightError(f"calibration must be the layer's inputs, of shape [n, {columns}], not {found}")
    if not moments.diagonal().isfinite().all():
        raise PackweightError("the calibration inputs hold NaN or infinity; gather them again in float32")
    return moments


def _covers(spans: list[Tensor], columns: int) -> bool:
    return all(span.dim() == 2 and len(span) == span.shape[1] for span in spans) and sum(map(len, spans)) == columns


class _Span(NamedTuple):
    places: list[int]  # of its columns in the order, rising
    root: Tensor  # upper triangular, with root @ root.T = its moments in that order


class Feedback:
    """The feedback of one layer. `moments` is X^T X or its diagonal squares, in the basis that the format stores.

    Input `order[j]` is rounded j-th, and the column numbers that the callbacks get are such places.
    """

    def __init__(self, moments: Tensor | Sequence[Tensor], order: Tensor) -> None:
        spans = Moments(moments).spans
        diagonal = Moments(moments).diagonal()
        usual = diagonal.clamp(max=_OUTLIER * diagonal[diagonal > 0].nanmedian().nan_to_num())
        scale = usual.mean().clamp(min=torch.finfo(diagonal.dtype).tiny)
        self.order = order
        # What a squared error in each column costs, once later columns have made up for what they can.
        self.importance = torch.empty_like(diagonal)
        self._spans = []
        self._panels: dict[tuple[int, int, int], tuple[Tensor, Tensor, Tensor]] = {}
        for span, places in zip(spans, self.order.argsort().split(list(map(len, spans))), strict=True):
            places, inputs = places.sort()
            span = span.index_select(0, inputs).index_select(1, inputs)
            self._spans.append(_Span(places.tolist(), _upper_root(span, scale)))
            self.importance[places] = self._spans[-1].root.diagonal().square()

    def round(self, weight: Tensor, group_starts: Sequence[int], start_group: StartGroup, width: int = 1) -> None:
        """Rounds `weight` [out, in], `width` columns at a time, in groups that begin at `group_starts`."""
        panels = {edges[0]: edges for edges in _panels([*group_starts, weight.shape[1]])}
        for start, values, pull, root in self._walk(weight, [*panels, weight.shape[1]]):
            _round_panel(values, pull, root, panels[start], start_group, width)

    def round_panels(self, weight: Tensor, size: int, step: int, round_panel: RoundPanel) -> None:
        """Rounds `weight` in panels of `size` columns, for a format that feeds errors back within each by itself."""
        for start, values, pull, root in self._walk(weight, [*range(0, weight.shape[1], size), weight.shape[1]]):
            if (start, size, step) not in self._panels:
                self._panels[start, size, step] = _panel_feedback(root, step)
            inverse, spread, costs = self._panels[start, size, step]
            values.sub_(round_panel(torch.addmm(values.T, pull.T, inverse), spread, costs).T)

    def _walk(self, weight: Tensor, edges: Sequence[int]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Each panel's start, values [columns, out], pull and root. The caller leaves the errors in the values.

        The output's error is (W - Q) @ root, so the columns done so far pull on a panel through one product, and only
        the panel's own small triangle is ever inverted.
        """
        errors = [weight.new_empty(len(span.places), len(weight), dtype=torch.float32) for span in self._spans]
        for start, stop in itertools.pairwise(edges):
            values = _columns(weight, self.order[start:stop])
            root, pull, members = values.new_zeros(stop - start, stop - start), torch.empty_like(values), []
            for span, error in zip(self._spans, errors, strict=True):
                own = slice(bisect.bisect_left(span.places, start), bisect.bisect_left(span.places, stop))
                rows = values.new_tensor(span.places[own], dtype=torch.long) - start
                root[rows[:, None], rows] = span.root[own, own]
                pull[rows] = span.root[: own.start, own].T @ error[: own.start]
                members.append((error[own], rows))
            yield start, values, pull, root
            for error, rows in members:
                torch.index_select(values, 0, rows, out=error)


def _columns(weight: Tensor, numbers: Tensor) -> Tensor:
    """A float32 copy [columns, out]. Neighbours are sliced, which is several times faster than gathering them."""
    first = int(numbers[0])
    are_neighbours = bool(numbers.diff().eq(1).all())
    chosen = weight[:, first : first + len(numbers)] if are_neighbours else weight.index_select(1, numbers)
    return chosen.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _inverse(root: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, torch.eye(len(root), dtype=root.dtype, device=root.device), upper=True)


def _panel_feedback(root: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inverse of a panel's root, and the spread and the costs for rounding `step` columns at a time."""
    inverse, steps = _inverse(root), torch.arange(len(root), device=root.device) // step
    is_own = steps[:, None] == steps
    own = root * is_own
    return inverse, own.where(is_own, own @ inverse), own.square().sum(dim=1)


def _upper_root(moments: Tensor, scale: Tensor) -> Tensor:
    """The Cholesky factor, taken from the other end."""
    reversed_moments = moments.flip(0, 1).div_(scale)
    for attempt in range(_DAMPING_TRIES):
        reversed_moments.diagonal().add_(DAMPING * 10**attempt)
        lower, failure = torch.linalg.cholesky_ex(reversed_moments)
        if not failure:
            return lower.flip(0, 1)
    raise PackweightError("the calibration statistics are not those of any inputs; gather them again")


def _panels(edges: Sequence[int]) -> list[Sequence[int]]:
    """The edges of the groups, cut into runs that are wide enough for an efficient product."""
    cuts = [0]
    for index, edge in enumerate(edges[1:], 1):
        if edge - edges[cuts[-1]] >= _PANEL_COLUMNS or index == len(edges) - 1:
            cuts.append(index)
    return [edges[first : last + 1] for first, last in itertools.pairwise(cuts)]


def _round_panel(
    values: Tensor, pull: Tensor, root: Tensor, edges: Sequence[int], start_group: StartGroup, width: int
) -> None:
    """Rounds `values` [columns, out], and leaves their errors in them."""
    first, spread = edges[0], _inverse(root).T
    # A row of `work` holds a column's corrected values until it is rounded, and its scaled error afterwards.
    work = torch.addmm(values, spread, pull)

    def sweep(edges: Sequence[int], visit: Callable[[slice, slice], None]) -> None:
        """Halving makes nearly all of the arithmetic a few large matrix products."""
        if len(edges) == 2:
            visit(slice(*edges), slice(edges[0] - first, edges[1] - first))
            return
        half = len(edges) // 2
        done, rest = slice(edges[0] - first, edges[half] - first), slice(edges[half] - first, edges[-1] - first)
        sweep(edges[: half + 1], visit)
        work[rest].addmm_(spread[rest, done], work[done], alpha=-1)
        sweep(edges[half:], visit)

    def round_group(group: slice, rows: slice) -> None:
        round_columns = start_group(group, work[rows].T)

        def round_step(step: slice, rows: slice) -> None:
            corrected = work[rows]
            rounded = round_columns(step, corrected.T).T
            values[rows].sub_(rounded)
            torch.mm(root[rows, rows].T, corrected - rounded, out=corrected)

        sweep([*range(group.start, group.stop, width), group.stop], round_step)

    sweep(edges, round_group)
