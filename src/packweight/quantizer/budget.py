"""Chooses each layer's format to fit a budget of bits or of bytes. With each choice priced, that is a knapsack."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from packweight.errors import PackweightError
from packweight.formats.exl2.encode import DEFAULT_BITS
from packweight.formats.format import Choice, Shape
from packweight.quantizer import knapsack
from packweight.quantizer.encoding import Tensors, naming
from packweight.quantizer.losses import Sensitivities, measured_losses, plain_losses
from packweight.quantizer.plan import Plan
from packweight.quantizer.progress import Report

# The loss is linear only in small errors, so no layer falls further than this below the budget unless it must.
_LARGEST_SHORTFALL, _LEVEL_STEP = 1.6, 0.1
# A type that is slow to decode has to be this much better than a fast one.
_SLOW_HANDICAP = 1.05


def fit_budget(
    plan: Plan, tensors: Callable[[], Tensors], calibrator: Sensitivities | None, report: Report, others: int = 0
) -> Plan:
    """The plan, revised if its recipe has a budget. Runs calibration if it has not run yet.

    `others` are the bytes of the output beside the planned weights. Without calibration, all layers count as equally
    sensitive, and the embedding and the head keep their types, unless the size has no room for those.
    """
    recipe, weights = plan.recipe, plan.inventory.weights
    options = {name: choice.options for name, choice in plan.choices.items()}
    # A format that takes any size is best left equal in all layers, unless calibration tells them apart.
    takes_any_size = recipe.format.budget == recipe.name and not any("recipe" in each for each in options.values())
    if not recipe.is_budget and not (takes_any_size and (calibrator or recipe.size is not None)):
        return plan
    layers = [name for name in options if not weights[name].is_end]
    if recipe.format.in_gguf:  # a file will hold these too
        layers += [name for name in plan.misfits if not weights[name].is_end]
    ends = [name for name in options if recipe.format.in_gguf and weights[name].is_end]
    ends = [name for name in ends if not calibrator or weights[name].kind in ("head", "embedding")]  # those it prices
    shapes: dict[str, Shape] = {name: weights[name].shape for name in (*layers, *ends)}
    candidates = {
        name: _by_size(recipe.format.candidates(shapes[name], options.get(name, {})), shapes[name]) for name in shapes
    }

    if recipe.size is None:
        bits, counted = recipe.bits or DEFAULT_BITS, {name: shapes[name] for name in layers}
        capacity = _capacity_of_bits(recipe.name, bits, candidates, counted)
    else:
        counted, capacity = _capacity_of_size(plan, recipe.size, others, candidates, shapes, calibrator is None)
        bits = 8 * capacity / max(sum(map(math.prod, counted.values())), 1)
    shapes = shapes if calibrator else counted
    unreached = {name for name in shapes if calibrator and calibrator.outputs(name) is None}

    # Layers that cannot be as small as the average leave less to the others.
    levels = (
        {name: _near(candidates[name], level, shapes[name], name in unreached) for name in shapes}
        for level in itertools.count(bits, -_LEVEL_STEP)
    )
    candidates = next(near for near in levels if _least_bytes(near, counted) <= capacity)
    losses = _losses(plan, tensors, candidates, bits, calibrator, report) | {name: [0] for name in unreached}
    sizes = {name: [_nbytes(choice, shapes[name]) for choice in candidates[name]] for name in shapes}
    solution = knapsack.solve([sizes[name] for name in counted], [losses[name] for name in counted], capacity)
    picks = dict(zip(counted, solution.choices, strict=True))
    # Outside the budget, the embedding and the head buy quality at the same price as the layers.
    picks |= {name: knapsack.cheapest(sizes[name], losses[name], solution.price) for name in shapes.keys() - picks}
    return replace(
        plan, choices=plan.choices | {name: candidates[name][picks[name]] for name in options if name in picks}
    )


def _losses(
    plan: Plan,
    tensors: Callable[[], Tensors],
    candidates: Mapping[str, list[Choice]],
    bits: float,
    calibrator: Sensitivities | None,
    report: Report,
) -> dict[str, Any]:
    losses: dict[str, Any] = {}
    for stored, tensor in tensors():
        if (weight := plan.inventory.by_name.get(stored)) is None or (name := weight.name) not in candidates:
            continue
        report("choosing formats", len(losses), len(candidates))
        with naming(name):
            if calibrator:
                found = measured_losses(weight, tensor, candidates[name], bits, calibrator)
            else:
                found = plain_losses(weight, tensor, candidates[name], bits)
        handicaps = (_SLOW_HANDICAP if choice.format.is_slow else 1 for choice in candidates[name])
        losses[name] = found and [loss * handicap for loss, handicap in zip(found, handicaps, strict=True)]
    return losses


def _capacity_of_bits(
    name: str, bits: float, candidates: Mapping[str, list[Choice]], shapes: Mapping[str, Shape]
) -> int:
    values = sum(map(math.prod, shapes.values()))
    capacity, least = int(bits * values) // 8, _least_bytes(candidates, shapes)
    if least > capacity:
        needed = math.ceil(800 * least / values) / 100
        raise PackweightError(f"this model's layers need at least {needed} bits a weight in {name}, not {bits}")
    return capacity


def _capacity_of_size(
    plan: Plan,
    size: int,
    others: int,
    candidates: Mapping[str, list[Choice]],
    shapes: dict[str, Shape],
    keeps_ends: bool,
) -> tuple[dict[str, Shape], int]:
    """The weights that share the size, and the bytes that are left for them."""
    layers = {name: shape for name, shape in shapes.items() if not plan.inventory.weights[name].is_end}
    for counted in (layers, shapes) if keeps_ends else (shapes,):
        rest = others + plan.without(counted).nbytes
        if (least := rest + _least_bytes(candidates, counted)) <= size:
            return counted, size - rest
    raise PackweightError(f"this model takes at least {math.ceil(least / 1e4) / 100} MB in {plan.recipe.name}")


def _least_bytes(candidates: Mapping[str, list[Choice]], shapes: Mapping[str, Shape]) -> int:
    return sum(_nbytes(candidates[name][0], shape) for name, shape in shapes.items())


def _nbytes(choice: Choice, shape: Shape) -> int:
    return choice.format.nbytes(shape, choice.options)


def _by_size(candidates: list[Choice], shape: Shape) -> list[Choice]:
    return sorted(candidates, key=lambda choice: _nbytes(choice, shape))


def _near(candidates: list[Choice], bits: float, shape: Shape, is_unreached: bool) -> list[Choice]:
    """A layer that the text does not reach, such as a vision tower's, gets the average."""
    if is_unreached:
        return [candidates[_last_within(candidates, bits, shape)]]
    too_small = sum(choice.bits(shape) < bits - _LARGEST_SHORTFALL for choice in candidates)
    return candidates[min(too_small, _last_within(candidates, bits, shape)) :]


def _last_within(candidates: list[Choice], bits: float, shape: Shape) -> int:
    """The index of the largest candidate of at most `bits`, or else 0."""
    return max(sum(choice.bits(shape) <= bits for choice in candidates) - 1, 0)
