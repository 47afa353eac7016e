"""Quantizes to EXL2: the inputs that matter most come first and get the widest codes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import planar
from packweight.formats.exl2.groups import SCALE_LEVELS, Group, assemble, group_starts, layout_of, unify
from packweight.formats.exl2.recipe import GROUP_SIZES, Recipe, groups_of_recipe, groups_within
from packweight.formats.exl2.stored import MAX_INPUTS
from packweight.formats.feedback import Calibration, Feedback, Moments, Round, expert_moments
from packweight.formats.host import on_cpu
from packweight.formats.matrix import PackedMatrix, map_bytes, stack_experts

DEFAULT_BITS = 4.25
# The best step is about this share of the one that clips nothing.
_SHRINK = {2: 0.72, 3: 0.88, 4: 0.98, 5: 1.03, 6: 1.06, 8: 1.08}
# Scale codes to try, around the one nearest to that.
_OFFSETS = (0, -1, 1)
_SMALLEST_UNIT = 2.0**-24
_LARGEST_WEIGHT = 2.0**14  # steps and decoded weights must stay finite in float16
_CHUNK_VALUES = 1 << 18


@on_cpu()
def encode(
    weight: Tensor,
    name: str,
    *,
    bits: float | None = None,
    calibration: Calibration = None,
    recipe: Recipe | None = None,
) -> PackedMatrix:
    groups, budget = _request(weight, name, bits, recipe)
    moments = expert_moments(calibration, weight.shape)
    experts = weight if weight.dim() == 3 else weight[None]
    matrices, sizes = [], GROUP_SIZES
    for index, expert in enumerate(experts):
        expert = expert.cpu()
        matrices.append(_encode_rows(expert, _arrange(expert, groups, budget, sizes, moments(index))))
        # A stack has room for the most scales and the most codes of any expert, so all take the first one's groups.
        sizes = (min(matrices[0].layout.scale_step, max(GROUP_SIZES)),) if weight.shape[-1] % 32 == 0 else sizes
    matrix = stack_experts(unify(matrices)) if weight.dim() == 3 else matrices[0]
    return map_bytes(matrix, lambda data: data.to(weight.device))


@on_cpu()
def row_encoder(
    weight: Tensor,
    name: str,
    *,
    bits: float | None = None,
    calibration: Calibration = None,
    recipe: Recipe | None = None,
) -> Callable[[Tensor], PackedMatrix]:
    """What the rows share is fixed beforehand, from the whole matrix."""
    groups, budget = _request(weight, name, bits, recipe)
    weight = weight.detach().cpu()
    columns = _arrange(weight, groups, budget, GROUP_SIZES, expert_moments(calibration, weight.shape)(0))
    by_group = weight.T.contiguous()[columns.order].split([group.size for group in columns.groups])
    units = [
        _unit(_wanted_steps(values.float(), group.bits)) for values, group in zip(by_group, columns.groups, strict=True)
    ]
    return on_cpu()(functools.partial(_encode_rows, columns=columns._replace(units=units)))


class _Columns(NamedTuple):
    order: Tensor
    groups: list[Group]
    feedback: Feedback | None
    units: list[Tensor] | None = None  # of each group's steps. Otherwise they follow the values as corrected.


def _request(weight: Tensor, name: str, bits: float | None, recipe: Recipe | None) -> tuple[list[Group] | None, float]:
    """The recipe's groups, and the budget that holds without one."""
    columns = weight.shape[-1]
    if columns % 16 or columns > MAX_INPUTS:
        raise PackweightError(
            f"{name} needs a multiple of 16 inputs, at most {MAX_INPUTS}, not {columns}; higgs4 takes any shape"
        )
    if bits is not None and recipe is not None:
        raise PackweightError(f"{name} takes either bits= or recipe=, not both")
    if max(abs(float(extreme)) for extreme in weight.aminmax()) > _LARGEST_WEIGHT:
        raise PackweightError(f"{name} decodes in float16, and this weight is too large for it; keep the layer dense")
    return None if recipe is None else groups_of_recipe(recipe, columns), DEFAULT_BITS if bits is None else bits


def _arrange(
    weight: Tensor, groups: list[Group] | None, bits: float, sizes: Sequence[int], moments: Moments | None
) -> _Columns:
    energy = torch.stack([rows.float().square().sum(dim=0) for rows in weight.split(256)]).sum(dim=0)
    # With no inputs to go by, large columns gain most from wide codes, and are best grouped with their like.
    feedback = None if moments is None else moments.feedback(1)
    order = energy.argsort(descending=True, stable=True) if feedback is None else feedback.order
    if groups is None:
        costs = energy[order] * (1 if feedback is None else feedback.importance)
        groups = groups_within(bits, costs, len(weight), sizes)
    return _Columns(order, groups, feedback)


def _encode_rows(weight: Tensor, columns: _Columns) -> PackedMatrix:
    order, groups, feedback, _ = columns
    starts, encoder = group_starts(groups), _GroupEncoder(columns, len(weight))
    if feedback is None:
        ordered = weight.T.contiguous()
        for start, group in zip(starts, groups, strict=True):
            span = slice(start, start + group.size)
            values = ordered[order[span]].float().T
            encoder.start_group(span, values)(span, values)
    else:
        feedback.round(weight, starts, encoder.start_group)
    scale_codes, scale_max = torch.stack(encoder.scale_codes, dim=1), torch.stack(encoder.scale_max)
    return assemble(layout_of(groups, len(order)), groups, encoder.planar_codes(), scale_codes, scale_max, order)


class _GroupEncoder:
    """Gathers codes and scales, group by group. It works on [inputs, outputs], where a column is contiguous."""

    def __init__(self, columns: _Columns, outputs: int) -> None:
        order, self._groups, self._feedback, self._units = columns
        self._codes = torch.empty(len(order), outputs, dtype=torch.uint8, device="cpu")
        self.scale_codes: list[Tensor] = []
        self.scale_max: list[Tensor] = []

    def start_group(self, columns: slice, values: Tensor) -> Round:
        number = len(self.scale_max)
        bits = self._groups[number].bits
        zero, wanted = 2 ** (bits - 1), _wanted_steps(values.T, bits)
        unit = _unit(wanted) if self._units is None else self._units[number]
        importance = None if self._feedback is None else self._feedback.importance[columns]
        levels = _choose_levels(values.T, bits, wanted, unit, importance)
        self.scale_max.append((unit * SCALE_LEVELS**2).half())
        self.scale_codes.append((levels - 1).to(torch.uint8))
        steps = _steps(levels, unit)

        def round_columns(columns: slice, values: Tensor) -> Tensor:
            integers = (values.T / steps).round_().clamp_(-zero, zero - 1)
            self._codes[columns] = integers + zero
            return integers.mul_(steps).T

        return round_columns

    def planar_codes(self) -> Tensor:
        runs, start = [], 0
        for bits, run in itertools.groupby(self._groups, key=lambda group: group.bits):
            count = sum(group.size for group in run)
            codes = F.pad(self._codes[start : start + count], (0, 0, 0, -count % 32), value=2 ** (bits - 1))
            chunks = codes.split(max(1, _CHUNK_VALUES // count), dim=1)
            runs.append(torch.cat([planar.pack_codes(chunk.T.contiguous(), bits) for chunk in chunks]))
            start += count
        return torch.cat(runs, dim=1)


def _steps(levels: Tensor, unit: Tensor) -> Tensor:
    return (levels.square() * unit).half().float()


def _wanted_steps(values: Tensor, bits: int) -> Tensor:
    """For each output of a group's `values` [inputs, outputs]."""
    zero = 2 ** (bits - 1)
    return torch.maximum(values.amax(dim=0) / (zero - 0.5), values.amin(dim=0) / -(zero + 0.5)) * _SHRINK[bits]


def _unit(wanted: Tensor) -> Tensor:
    """It is a float16 subnormal, often of few bits. Rounding it up leaves the largest output in range."""
    return ((wanted.max() / SCALE_LEVELS**2 / _SMALLEST_UNIT).ceil().clamp(min=1) * _SMALLEST_UNIT).half().float()


def _choose_levels(values: Tensor, bits: int, wanted: Tensor, unit: Tensor, importance: Tensor | None) -> Tensor:
    """From 1 to 16, for each output."""
    zero = 2 ** (bits - 1)
    levels = ((wanted / unit).sqrt().round() + values.new_tensor(_OFFSETS)[:, None]).clamp(1, SCALE_LEVELS)
    errors = []
    for steps in _steps(levels, unit):
        scaled = values / steps
        squares = scaled.sub_(scaled.round().clamp_(-zero, zero - 1)).square_()
        errors.append((squares if importance is None else squares.mul_(importance[:, None])).sum(dim=0) * steps**2)
    return levels.gather(0, torch.stack(errors).min(dim=0, keepdim=True).indices)[0]
