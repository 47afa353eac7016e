"""The format, the options and the size of each weight of an inventory."""

import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from packweight.errors import PackweightError
from packweight.formats.format import Choice, Options
from packweight.formats.registry import FORMATS
from packweight.quantizer.inventory import Inventory, Weight
from packweight.quantizer.mixes import WeightPosition, fitting_type, preferred_type
from packweight.quantizer.recipes import Recipe

# Statistics belong to one weight, so for a model they are given by parameter name.
STATISTICS = ("importance", "calibration")


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    inventory: Inventory
    choices: dict[str, Choice]
    misfits: list[str]  # they stay dense, since the format cannot have rows of their length
    fallbacks: list[str]  # for the same reason, they get a larger type than the mix would choose

    @property
    def nbytes(self) -> int:
        """Of the weights that are packed."""
        weights = self.inventory.weights
        return sum(format.nbytes(weights[name].shape, options) for name, (format, options) in self.choices.items())

    @property
    def block_bits(self) -> float:
        """The average over the packed weights but the embedding and the head. 0 if there are none."""
        blocks = self.without([name for name, weight in self.inventory.weights.items() if weight.is_end])
        return 8 * blocks.nbytes / max(sum(math.prod(self.inventory.weights[name].shape) for name in blocks.choices), 1)

    def without(self, names: Collection[str]) -> "Plan":
        choices = {name: choice for name, choice in self.choices.items() if name not in names}
        misfits = [name for name in self.misfits if name not in names]
        return replace(self, inventory=self.inventory.without(names), choices=choices, misfits=misfits)

    def weight(self, name: str) -> Weight | None:
        """The weight that has this among its names, if it is to be packed."""
        weight = self.inventory.by_name.get(name)
        return weight if weight and weight.name in self.choices else None


def make_plan(inventory: Inventory, recipe: Recipe, options: Options, in_memory: bool = False) -> Plan:
    """The recipe's fixed choices, which a budget then revises.

    A mix's last resort is f16. That makes a file smaller, but `in_memory` it is taken only where llama.cpp would.
    """
    base, weights = recipe.format, inventory.weights
    options = {**options, **({} if recipe.is_budget or recipe.bits is None else {"bits": recipe.bits})}
    base.check_options({key: value for key, value in options.items() if value is not None})
    has_importance = _check_statistics(options, weights)
    choices, misfits, fallbacks = {}, [], []
    for name, weight in weights.items():
        format, own = base, _options_for(name, options)
        if base.in_gguf and base.takes_calibration:
            place = WeightPosition(
                weight.layer, inventory.layers, inventory.heads_per_kv, inventory.experts, has_importance
            )
            preferred = preferred_type(recipe.fixed, weight.role, weight.shape, place)
            format = FORMATS[fitting_type(preferred, weight.shape[-1])]
            if format.lossless and in_memory and not inventory.in_llama_form:
                misfits.append(name)
                continue
            if format.name != preferred and weight.role != "head":
                fallbacks.append(name)
        elif weight.is_end and not base.in_gguf:
            if weight.kind != "head" or len(weight.names) > 1 or (head := base.head_options(own)) is None:
                continue
            own = head
        if format.fits(weight.shape[-1]):
            choices[name] = Choice(format, own)
        else:
            misfits.append(name)
    for name, defaults in base.model_options({name: weights[name].shape for name in choices}).items():
        choices[name] = Choice(choices[name].format, {**defaults, **choices[name].options})
    return Plan(recipe, inventory, choices, misfits, fallbacks)


def warn_of_misfits(plan: Plan) -> None:
    warn_of(
        f"these weights stay dense, since their rows do not fit {plan.recipe.name}: {{}}. nf4 takes any shape",
        [f"{name} {list(plan.inventory.weights[name].shape)}" for name in plan.misfits],
    )


def warn_of(message: str, names: list[str], shown: int = 3) -> None:
    if names:
        more = f" and {len(names) - shown} more" if len(names) > shown else ""
        warnings.warn(message.format(", ".join(names[:shown]) + more), stacklevel=3)


def _check_statistics(options: Options, weights: Mapping[str, Weight]) -> bool:
    """Whether any are given."""
    given = [key for key in STATISTICS if options.get(key) is not None]
    for key in given:
        if not isinstance(options[key], Mapping) or not options[key].keys() & weights.keys():
            raise PackweightError(
                f"for a model, {key}= is a dict with parameter names as keys, like {list(weights)[:2]}"
            )
    return bool(given)


def _options_for(name: str, options: Options) -> Options:
    chosen = {key: value.get(name) if key in STATISTICS and value else value for key, value in options.items()}
    return {key: value for key, value in chosen.items() if value is not None}
