"""Rounding to integer codes: a search for each group's range, and then error feedback if there is a calibration."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats import bit_strings
from packweight.formats.feedback import Calibration, Moments, Round, row_runs
from packweight.formats.host import on_cpu
from packweight.formats.integer.groups import Groups
from packweight.formats.layout import ceil_div

# The shares of a group's range that are tried. Clipping its extremes makes the steps finer for all the others.
_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7)
_CACHED_VALUES = 1 << 17
_FEEDBACK_COLUMNS = 128


class Settings(NamedTuple):
    bits: int
    size: int  # of a group
    symmetric: bool
    dtype: torch.dtype  # of the scales


@on_cpu()
def encode_groups(weight: Tensor, settings: Settings, calibration: Calibration = None) -> list[Groups]:
    """One for each expert of [experts, out, in], or one for [out, in]."""
    matrix, (outputs, columns) = weight.flatten(0, -2), weight.shape[-2:]
    codes = torch.empty(matrix.shape, dtype=torch.uint8)
    scales, zero_points = torch.empty(2, len(matrix), ceil_div(columns, settings.size), dtype=torch.float32)
    step = max(1, _CACHED_VALUES // columns)
    for run, moments in row_runs(calibration, weight.shape, step):
        values = matrix[run].to("cpu", torch.float32)
        importance = None if moments is None else _importance(moments)
        ranges = [_best_ranges(rows, importance, settings) for rows in values.split(step)]
        scales[run], zero_points[run] = map(torch.cat, zip(*ranges, strict=True))
        if moments is None:
            grid = scales[run, :, None], zero_points[run, :, None]
            codes[run] = _nearest(_in_groups(values, settings.size), *grid, settings.bits).flatten(1)[:, :columns]
        else:
            codes[run] = _with_feedback(values, scales[run], zero_points[run], moments, settings)
    return [
        Groups(
            settings.bits,
            columns,
            settings.size,
            bit_strings.pack(codes[rows].T.contiguous(), settings.bits),
            scales[rows].to(settings.dtype),
            None if settings.symmetric else zero_points[rows].byte(),
        )
        for rows in (slice(start, start + outputs) for start in range(0, len(matrix), outputs))
    ]


def _importance(moments: Moments) -> Tensor:
    """An input that the text never reached may still matter."""
    squares = moments.diagonal()
    return squares / squares.mean().clamp(min=torch.finfo(torch.float32).tiny) + 0.01


def _in_groups(values: Tensor, size: int) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


def _nearest(values: Tensor, scales: Tensor, zero_points: Tensor, bits: int) -> Tensor:
    return (values / scales).round_().add_(zero_points).clamp_(0, 2**bits - 1)


def _best_ranges(rows: Tensor, importance: Tensor | None, settings: Settings) -> tuple[Tensor, Tensor]:
    """Scales, which their type holds exactly, and zero points [out, groups]."""
    bits, limits = settings.bits, torch.finfo(settings.dtype)
    groups, half, top = _in_groups(rows, settings.size), 2 ** (bits - 1), 2**bits - 1
    below, above = -groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    whole = torch.maximum(below / half, above / (half - 1)) if settings.symmetric else below / top + above / top
    smallest = max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny)
    whole.clamp_(min=smallest)
    zero_points = torch.full_like(whole, half) if settings.symmetric else (below / whole).round_().clamp_(0, top)
    weights = None if importance is None else _in_groups(importance, settings.size)
    best, least = whole, torch.full_like(whole, torch.inf)
    for share in _SHARES[: 1 if bits == 8 else None]:
        scales = (share * whole).clamp_(smallest, limits.max).to(settings.dtype).float()
        steps = groups / scales
        errors = steps.round().clamp_(-zero_points, top - zero_points).sub_(steps).square_()
        errors.mul_((scales / whole).square())
        # Where nothing tells which inputs matter, least squares would clip the large weights, which matter most.
        error = errors.mul_(errors if weights is None else weights).sum(-1, keepdim=True)
        best, least = scales.where(error < least, best), error.minimum(least)
    return best[..., 0], zero_points[..., 0]


def _with_feedback(values: Tensor, scales: Tensor, zero_points: Tensor, moments: Moments, settings: Settings) -> Tensor:
    """The scales are fixed beforehand, so the columns can go in any order."""
    feedback = moments.feedback(1)
    inputs, codes = feedback.order.tolist(), torch.empty(values.shape[::-1], dtype=torch.uint8)
    grids = list(zip(scales.T.contiguous()[..., None], zero_points.T.contiguous()[..., None], strict=True))

    def round_column(column: slice, corrected: Tensor) -> Tensor:
        scale, zero_point = grids[inputs[column.start] // settings.size]
        nearest = _nearest(corrected, scale, zero_point, settings.bits)
        codes[inputs[column.start]] = nearest[:, 0]
        return nearest.sub_(zero_point).mul_(scale)

    def start_panel(columns: slice, corrected: Tensor) -> Round:
        return round_column

    feedback.round(values, range(0, len(inputs), _FEEDBACK_COLUMNS), start_panel)
    return codes.T
