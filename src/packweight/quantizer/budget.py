"""Chooses each layer's format to fit a budget of bits.

The loss grows linearly with each layer's relative squared error (arXiv 2411.17525). So one sensitivity for the layer,
times each format's error on a sample of its rows, prices every choice, and what is left is a knapsack.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from packweight.errors import PackweightError
from packweight.formats.blocks import GGUF_BLOCKS
from packweight.formats.exl2.encode import DEFAULT_BITS
from packweight.formats.exl2.groups import Group, layout_of
from packweight.formats.exl2.recipe import GROUP_SIZES, MAX_BITS, MIN_BITS
from packweight.formats.feedback import Calibration
from packweight.formats.gguf.grids import GRID_NAMES
from packweight.formats.higgs.encode import layout_for
from packweight.formats.layout import Layout, ceil_div
from packweight.quantizer import knapsack
from packweight.quantizer.planning import Choice, Plan, pack, plan_model
from packweight.quantizer.recipes import BUDGETED, nearest_recipe
from packweight.quantizer.streaming import Job, Report, Tensors, dense
from packweight.quantizer.weights import Weight

if TYPE_CHECKING:
    from packweight.quantizer.calibration.study import Study

_WIDE_TYPES = ("iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k")
_NARROW_TYPES = ("iq4_nl", "q4_1", "q5_0", "q5_1")
_HIGGS_FORMATS = ("higgs2", "higgs3", "higgs4", "higgs8")
_EXL2_STEP = 1 / 8
# Linearity holds for small errors, so no layer falls further than this below the budget unless it must.
_LARGEST_SHORTFALL = 1.6
_SAMPLE_ROWS = 64
_SAMPLE_EXPERTS = 4

# Each one's shape [..., out, in], and its encoder's options.
_Layers = Mapping[str, tuple[Sequence[int], Mapping[str, Any]]]


class _Candidate(NamedTuple):
    choice: Choice
    nbytes: int


def plan_within_budget(
    model: nn.Module,
    weights: Mapping[str, Weight],
    format: str,
    options: Mapping[str, Any],
    matrices: Tensors,
    study: "Study | None",
    report: Report,
) -> Plan:
    """`plan_model`, and then the budget if there is one. `matrices` is read only then. The study ends up measured."""
    bits = options.get("bits")
    recipe = nearest_recipe(format, bits)
    if format in BUDGETED:
        options = {key: value for key, value in options.items() if key != "bits"}
    plan = plan_model(model, weights, recipe, options)
    # With nothing to tell them apart, the layers of exl2 are best left equal.
    if format not in BUDGETED and not (format == "exl2" and study and options.get("recipe") is None):
        if study and plan.choices:
            study.measure(sensitivities=False)
        return plan
    layers = {
        name: (weights[name].shape, plan.choices[name].options if name in plan.choices else {})
        for name in [*plan.choices, *(plan.misfits if format == "gguf" else ())]
        if weights[name].kind not in ("embedding", "head")
    }
    chosen = _fit(format, bits or DEFAULT_BITS, layers, matrices, study, report)
    return Plan({name: chosen.get(name, choice) for name, choice in plan.choices.items()}, plan.misfits, [])


def fit_tensors(job: Job, matrices: Callable[[], Tensors]) -> dict[str, Choice]:
    """The budget of matrices that belong to no model."""
    layers: _Layers = {name: (matrix.shape, {}) for name, matrix in matrices()}
    return _fit(job.format, job.bits or DEFAULT_BITS, layers, matrices(), None, job.report)


def _fit(
    format: str,
    bits: float,
    layers: _Layers,
    matrices: Tensors,
    study: "Study | None",
    report: Report,
) -> dict[str, Choice]:
    """Without a study, all layers are equally sensitive."""
    candidates = {name: _candidates(format, bits, *layer) for name, layer in layers.items()}
    values = sum(math.prod(shape) for shape, _ in layers.values())
    capacity, least = int(bits * values) // 8, sum(options[0].nbytes for options in candidates.values())
    if least > capacity:
        raise PackweightError(
            f"this model's layers need at least {math.ceil(800 * least / values) / 100} bits a weight in {format}, "
            f"not {bits}"
        )
    if study:
        study.measure(sensitivities=True)

    losses: dict[str, Any] = {}
    for name, matrix in matrices:
        if name not in layers:
            continue
        report("choosing formats", len(losses), len(layers))
        try:
            if study:
                measure = functools.partial(_measured_losses, name, matrix, candidates[name], bits, study)
                losses[name] = study.store.remember(f"losses.{format}.{bits}.{name}", measure)
            else:
                losses[name] = _errors(_sample_rows(matrix), candidates[name])
        except PackweightError as error:
            raise PackweightError(f"cannot quantize {name}: {error}") from error
    # A layer that the text does not reach, such as a vision tower's, gets the average.
    for name in [name for name in layers if losses[name] is None]:
        candidates[name], losses[name] = [candidates[name][_last_within(candidates[name], bits, layers[name][0])]], [0]
    sizes = [[candidate.nbytes for candidate in options] for options in candidates.values()]
    chosen = knapsack.solve(sizes, [losses[name] for name in candidates], max(capacity, sum(map(min, sizes))))
    return {name: options[index].choice for (name, options), index in zip(candidates.items(), chosen, strict=True)}


def _candidates(format: str, bits: float, shape: Sequence[int], options: Mapping[str, Any]) -> list[_Candidate]:
    """From the smallest to the largest."""
    *stack, rows, columns = shape

    def nbytes(layout: Layout) -> int:
        return math.prod(stack) * (rows * layout.row_bytes + 4 * layout.shared_words)

    if format == "gguf":
        names = [*(_WIDE_TYPES if columns % 256 == 0 else _NARROW_TYPES), "q8_0"]
        names = ["f16"] if columns % GGUF_BLOCKS["q8_0"].values else names
        found = [_Candidate(Choice(name, dict(options)), nbytes(Layout(name, name, columns))) for name in names]
    elif format == "higgs":
        sizes = {key: value for key, value in options.items() if key in ("p", "group_size", "hadamard_size")}
        found = [
            _Candidate(Choice(name, dict(options)), nbytes(layout_for(name, columns, "f16", **sizes)))
            for name in _HIGGS_FORMATS
        ]
    else:
        # A row grows by one bit in one group at a time, so budgets between those sizes would go to waste.
        group = min(GROUP_SIZES)
        least = 8 * nbytes(layout_of([Group(2, group)] * ceil_div(columns, group), columns)) / math.prod(shape)
        step = group * math.ceil(_EXL2_STEP * columns / group) / columns
        budgets = [least + step * index for index in range(-int(_EXL2_STEP / step), int(MAX_BITS / step))]
        found = [
            _Candidate(Choice(format, {**options, "bits": budget + 1e-9}), round(budget * math.prod(shape) / 8))
            for budget in budgets
            if MIN_BITS <= budget < MAX_BITS
        ] or [_Candidate(Choice(format, {**options, "bits": MAX_BITS}), round(least * math.prod(shape) / 8))]
    found.sort(key=lambda candidate: candidate.nbytes)
    too_small = sum(8 * candidate.nbytes < (bits - _LARGEST_SHORTFALL) * math.prod(shape) for candidate in found)
    return found[min(too_small, _last_within(found, bits, shape)) :]


def _last_within(candidates: list[_Candidate], bits: float, shape: Sequence[int]) -> int:
    """The index of the largest candidate of at most `bits`, or else 0."""
    return max(sum(8 * candidate.nbytes <= bits * math.prod(shape) for candidate in candidates) - 1, 0)


def _sample_rows(matrix: Tensor) -> Tensor:
    rows = matrix.flatten(0, -2)
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[:_SAMPLE_ROWS]
    return dense(rows[chosen.to(rows.device)]).float().cpu()


def _relative_errors(rows: Tensor, choice: Choice, calibration: Calibration = None) -> Tensor:
    options = {key: value for key, value in choice.options.items() if key not in ("importance", "calibration")}
    errors = pack(rows, Choice(choice.format, options), calibration).dequantize() - rows
    return errors / rows.norm(dim=1, keepdim=True).clamp(min=1e-30)


def _errors(rows: Tensor, candidates: list[_Candidate]) -> list[float]:
    return [float(_relative_errors(rows, choice).square().sum(dim=1).mean()) for choice, _ in candidates]


def _measured_losses(
    name: str, matrix: Tensor, candidates: list[_Candidate], bits: float, study: "Study"
) -> list[float] | None:
    """The KL that each candidate adds. It is measured with error feedback, which helps layers unequally."""
    probe, calibration = study.probe(name), study.calibration(name)
    if probe is None:
        return None
    inputs, costs = probe.inputs.float(), probe.costs

    def divergence(choice: Choice) -> float:
        def of(matrix: Tensor, calibration: Calibration, tokens: Any) -> Tensor:
            errors = _relative_errors(_sample_rows(matrix), choice, calibration)
            return costs[tokens] @ (inputs[tokens] @ errors.T).square().mean(dim=1)

        if not isinstance(calibration, list):
            return float(of(matrix, calibration, slice(None)))
        shares = torch.bincount(probe.experts, costs * inputs.square().sum(dim=1), len(calibration))
        largest, experts = shares.topk(min(_SAMPLE_EXPERTS, len(shares)))
        measured = sum(of(matrix[e], calibration[e], probe.experts == e) for e in experts.tolist())
        return float(measured * (shares.sum() / largest.sum()).nan_to_num())

    if candidates[0].choice.format == "exl2":
        # Widths mix freely, so each further bit quarters the error. A sample's own tables would distort its size.
        sampled = min(_SAMPLE_ROWS, matrix.shape[-2])
        tables = 32 / sampled - 32 / matrix.shape[-2]
        typical = min(max(bits, 3.0) + tables, MAX_BITS)
        loss = divergence(Choice("exl2", {"bits": typical}))
        return [loss * 4 ** (typical - tables - choice.options["bits"]) for choice, _ in candidates]

    # Feedback does less for lattice types, which round a whole block at once, so they have their own sensitivity.
    errors, losses = _errors(_sample_rows(matrix), candidates), [0.0] * len(candidates)
    for lattice in (False, True):
        kin = [index for index, (choice, _) in enumerate(candidates) if (choice.format in GRID_NAMES) == lattice]
        if kin:
            typical = min(kin, key=lambda index: abs(8 * candidates[index].nbytes / matrix.numel() - bits))
            sensitivity = divergence(candidates[typical].choice) / max(errors[typical], 1e-30)
            for index in kin:
                losses[index] = sensitivity * errors[index]
    return losses
