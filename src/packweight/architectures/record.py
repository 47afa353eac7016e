"""What the table of architectures can say about each of them."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.transforms import Transform, scale_rows

Values = dict[str, Any]

# The attribute that marks the config of a model whose weights have taken up its Multipliers.
FOLDED = "multipliers_in_weights"

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Rule:
    """Settings that are more than a renamed key.

    `read(header, values)` gives config values, and sees those read before. `write(config)` gives GGUF keys, and
    tensors under names that end in ".weight".
    """

    read: Callable[[Header, Values], Values]
    write: Callable[[Any], Values] = lambda config: {}


@dataclass(frozen=True)
class Multipliers:
    """Settings for which a file has no keys, since they are multiplied into its weights."""

    neutral: Mapping[str, Any]  # the values that they have from then on
    factors: Callable[[str, Any], Tensor]  # of a parameter's name and the config: one for each row, or for all

    def transform(self, model_name: str) -> Transform:
        return scale_rows(partial(self.factors, model_name))


@dataclass(frozen=True)
class Architecture:
    name: str  # general.architecture
    model_type: str  # in transformers
    # A module or parameter of the model -> its GGUF name, or several whose rows it joins. "{}" is the layer's number.
    tensors: Mapping[str, str | tuple[str, ...]]
    # A config attribute -> its GGUF key, which is required unless `defaults` has the attribute.
    keys: Mapping[str, str]
    # Where an attribute has no key, this is the value that every file stands for.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    # (pattern in the model's name, transform), in the order in which reading applies them.
    transforms: tuple[tuple[str, Transform], ...] = ()
    # Chooses among entries of one name: the last that holds is taken.
    when: Callable[[Header], bool] = lambda header: True
    model_class: str | None = None  # None: the model type's causal language model
    # Chooses among entries of one model type: the first that holds for a config writes it.
    writes: Callable[[Any], bool] = lambda config: True
    # The keys that say how the tensors are laid out. A file that lacks any is saved again with new ones.
    layout_keys: tuple[str, ...] = ()
    multipliers: Multipliers | None = None

    def file_names(self, model_name: str) -> tuple[str, ...] | None:
        for template, suffix, layer in _readings(model_name):
            if template in self.tensors:
                return tuple(name.format(layer) + suffix for name in _as_tuple(self.tensors[template]))
        return None

    def model_name(self, file_name: str) -> str | None:
        for template, suffix, layer in _readings(file_name):
            for name, stored in self.tensors.items():
                if template in _as_tuple(stored):
                    return name.format(layer) + suffix
        return None

    def transforms_of(self, model_name: str) -> list[Transform]:
        listed = [transform for pattern, transform in self.transforms if re.search(pattern, model_name)]
        return [*listed, self.multipliers.transform(model_name)] if self.multipliers else listed

    def drop_multipliers(self, config: Any) -> None:
        """Makes `config` that of the weights as a file holds them."""
        config.update(copy.deepcopy({**self.multipliers.neutral, FOLDED: True}) if self.multipliers else {})


def layer_number(name: str) -> int | None:
    found = _LAYER_NUMBER.search(name)
    return int(found[0]) if found else None


def _as_tuple(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _readings(name: str) -> list[tuple[str, str, int | None]]:
    """The (template, suffix, layer) under which a table may list `name`: whole, or as a module's weight or bias."""
    template, layer = _LAYER_NUMBER.sub("{}", name, count=1), layer_number(name)
    module, _, last = template.rpartition(".")
    return [(template, "", layer), *([(module, f".{last}", layer)] if last in ("weight", "bias") else [])]
