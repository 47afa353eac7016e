"""Quantizing while loading. The dense model is never held, and no text is used, so that loading stays quick."""

from torch import nn

from packweight.errors import PackweightError
from packweight.formats.format import Options
from packweight.quantizer import inventory
from packweight.quantizer.budget import fit_budget
from packweight.quantizer.encoding import Tensors, encoded
from packweight.quantizer.layers import Patterns, matching_names
from packweight.quantizer.plan import Plan, make_plan, warn_of_misfits
from packweight.quantizer.progress import silent
from packweight.quantizer.recipes import Recipe
from packweight.quantizer.sources import ModelSource


def plan_for(empty: nn.Module, recipe: Recipe, skip: Patterns, options: Options) -> Plan:
    weights = inventory.of_model(empty, recipe.format).without(matching_names(empty, skip))
    plan = make_plan(weights, recipe, options, in_memory=True)
    if not plan.choices:
        kind = type(empty).__name__
        raise PackweightError(f"this {kind} has no weight that {recipe.name} can hold; nf4 takes any shape")
    warn_of_misfits(plan)
    return plan


def quantized_tensors(source: ModelSource, recipe: Recipe) -> Tensors:
    plan = plan_for(source.model, recipe, None, {})
    return encoded(source.tensors(), fit_budget(plan, source.tensors, None, silent))
