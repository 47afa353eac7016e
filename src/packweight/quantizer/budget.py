"""Chooses each layer's format to fit a budget of bits.

The loss grows linearly with each layer's relative squared error (arXiv 2411.17525). So one sensitivity for the layer,
times each format's error on a sample of its rows, prices every choice, and what is left is a knapsack.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.exl2.encode import DEFAULT_BITS
from packweight.formats.feedback import Calibration
from packweight.formats.format import Choice, Shape
from packweight.quantizer import knapsack
from packweight.quantizer.encoding import Statistics, Tensors, dense, naming
from packweight.quantizer.plan import STATISTICS, Plan
from packweight.quantizer.progress import Report
from packweight.tensor.writes import quantize_as

# Linearity holds for small errors, so no layer falls further than this below the budget unless it must.
_LARGEST_SHORTFALL = 1.6
_SAMPLE_ROWS = 64
_SAMPLE_EXPERTS = 4


class Sensitivities(Statistics, Protocol):
    store: Any

    def measure(self, sensitivities: bool) -> None: ...

    def probe(self, name: str) -> Any: ...


def fit_budget(plan: Plan, tensors: Callable[[], Tensors], calibrator: Sensitivities | None, report: Report) -> Plan:
    """The plan, revised if its recipe has a budget. Runs calibration if it has not run yet.

    Without calibration, all layers count as equally sensitive.
    """
    recipe, weights = plan.recipe, plan.inventory.weights
    layers = {name: choice.options for name, choice in plan.choices.items() if not weights[name].is_end}
    # A format that takes any size is best left equal in all layers, unless calibration tells them apart.
    takes_any_size = recipe.format.budget == recipe.name and not any("recipe" in each for each in layers.values())
    if not recipe.is_budget and not (takes_any_size and calibrator):
        if calibrator and plan.choices:
            calibrator.measure(sensitivities=False)
        return plan
    if recipe.format.in_gguf:  # a file will hold these too
        layers |= {name: {} for name in plan.misfits if not weights[name].is_end}
    bits = recipe.bits or DEFAULT_BITS
    shapes = {name: weights[name].shape for name in layers}
    candidates = {
        name: _near(recipe.format.candidates(shapes[name], layers[name]), bits, shapes[name]) for name in layers
    }
    capacity = _capacity(recipe.name, bits, candidates, shapes)
    if calibrator:
        calibrator.measure(sensitivities=True)

    losses: dict[str, Any] = {}
    for stored, tensor in tensors():
        if (weight := plan.inventory.by_name.get(stored)) is None or (name := weight.name) not in layers:
            continue
        report("choosing formats", len(losses), len(layers))
        matrix = weight.as_matrix(tensor)
        with naming(name):
            if calibrator:
                measure = functools.partial(_measured_losses, name, matrix, candidates[name], bits, calibrator)
                losses[name] = calibrator.store.remember(f"losses.{recipe.name}.{bits}.{name}", measure)
            else:
                losses[name] = _errors(_sample_rows(matrix), candidates[name])
    # A layer that the text does not reach, such as a vision tower's, gets the average.
    for name in [name for name in layers if losses[name] is None]:
        candidates[name], losses[name] = [candidates[name][_last_within(candidates[name], bits, shapes[name])]], [0]
    sizes = [[_nbytes(choice, shapes[name]) for choice in candidates[name]] for name in layers]
    picks = knapsack.solve(sizes, [losses[name] for name in layers], max(capacity, sum(map(min, sizes))))
    chosen = {name: candidates[name][pick] for name, pick in zip(layers, picks, strict=True)}
    return replace(plan, choices={name: chosen.get(name, choice) for name, choice in plan.choices.items()})


def _capacity(name: str, bits: float, candidates: Mapping[str, list[Choice]], shapes: Mapping[str, Shape]) -> int:
    values = sum(map(math.prod, shapes.values()))
    capacity, least = int(bits * values) // 8, sum(_nbytes(candidates[layer][0], shapes[layer]) for layer in shapes)
    if least > capacity:
        needed = math.ceil(800 * least / values) / 100
        raise PackweightError(f"this model's layers need at least {needed} bits a weight in {name}, not {bits}")
    return capacity


def _nbytes(choice: Choice, shape: Shape) -> int:
    return choice.format.nbytes(shape, choice.options)


def _bits(choice: Choice, shape: Shape) -> float:
    return 8 * _nbytes(choice, shape) / math.prod(shape)


def _near(candidates: list[Choice], bits: float, shape: Shape) -> list[Choice]:
    """From the smallest to the largest."""
    candidates = sorted(candidates, key=lambda choice: _nbytes(choice, shape))
    too_small = sum(_bits(choice, shape) < bits - _LARGEST_SHORTFALL for choice in candidates)
    return candidates[min(too_small, _last_within(candidates, bits, shape)) :]


def _last_within(candidates: list[Choice], bits: float, shape: Shape) -> int:
    """The index of the largest candidate of at most `bits`, or else 0."""
    return max(sum(_bits(choice, shape) <= bits for choice in candidates) - 1, 0)


def _sample_rows(matrix: Tensor) -> Tensor:
    rows = matrix.flatten(0, -2)
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[:_SAMPLE_ROWS]
    return dense(rows[chosen.to(rows.device)]).float().cpu()


def _relative_errors(rows: Tensor, choice: Choice, calibration: Calibration = None) -> Tensor:
    options = {key: value for key, value in choice.options.items() if key not in STATISTICS}
    options |= {} if calibration is None else {"calibration": calibration}
    errors = quantize_as(rows, choice.format, **options).dequantize() - rows
    return errors / rows.norm(dim=1, keepdim=True).clamp(min=1e-30)


def _errors(rows: Tensor, candidates: list[Choice]) -> list[float]:
    return [float(_relative_errors(rows, choice).square().sum(dim=1).mean()) for choice in candidates]


def _measured_losses(
    name: str, matrix: Tensor, candidates: list[Choice], bits: float, calibrator: Sensitivities
) -> list[float] | None:
    """The KL that each candidate adds. It is measured with error feedback, which helps layers unequally."""
    probe, calibration = calibrator.probe(name), calibrator.moments(name)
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

    rows = matrix.shape[-2]
    if known := candidates[0].format.extrapolated_losses(candidates, bits, rows, min(_SAMPLE_ROWS, rows), divergence):
        return known

    # Feedback does less for lattice types, which round a whole block at once, so they have their own sensitivity.
    errors, losses = _errors(_sample_rows(matrix), candidates), [0.0] * len(candidates)
    for lattice in (False, True):
        kin = [index for index, choice in enumerate(candidates) if choice.format.lattice == lattice]
        if kin:
            typical = min(kin, key=lambda index: abs(_bits(candidates[index], matrix.shape) - bits))
            sensitivity = divergence(candidates[typical]) / max(errors[typical], 1e-30)
            for index in kin:
                losses[index] = sensitivity * errors[index]
    return losses
