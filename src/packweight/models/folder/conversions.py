"""transformers' rules for the tensors of a model's folders: how they are renamed, and split, merged or transposed."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key

from packweight import upstream
from packweight.errors import PackweightError


@dataclass
class Conversion:
    """The stored tensors that one converter makes into one or more parameters."""

    converter: Any
    target: str  # the first of those parameters
    inputs: dict[str, str] = field(default_factory=dict)  # each stored name, with the pattern that it matches

    @property
    def stacks_experts(self) -> bool:
        kinds = [type(operation).__name__ for operation in self.converter.operations]
        return kinds in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])

    def run(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The operations are torch's own, so what they do by whole rows leaves a packed tensor packed."""
        converter = copy.deepcopy(self.converter)
        for stored, pattern in self.inputs.items():
            converter.add_tensor(self.target, stored, pattern, functools.partial(read, stored))
        try:
            results = converter.convert(self.target, model=model, config=model.config)
        except PackweightError:
            raise
        except Exception as error:  # each operation fails in its own way at a wrong shape
            raise PackweightError(f"{list(self.inputs)!s:.200} do not make {self.target!r}: {error}") from error
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class Rules:
    """Some renamings depend on the names that came before, so each method takes all names and copies the rules."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        self._model, self._names = model, names
        self._reading = get_model_conversion_mapping(model)
        # A prefix is dropped only from the checkpoints that have it, so it is not put back.
        self._writing = [
            rule
            for rule in reversed(get_model_conversion_mapping(model, add_legacy=False))
            if isinstance(rule, WeightRenaming) and type(rule).__name__ != "PrefixChange"
        ]

    def read(self, stored_names: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
        """The model's name for each stored one, which may be that of a piece or of nothing, and the conversions."""
        rules = copy.deepcopy(self._reading)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        names: dict[str, str] = {}
        conversions: dict[str, Conversion] = {}
        for stored in sorted(stored_names, key=dot_natural_key):
            renamed = _renamed(stored, renamings)
            names[stored] = self.in_model(renamed)
            for converter in converters:
                target, pattern = converter.rename_source_key(renamed)
                if pattern is not None:
                    if (target := self.in_model(target)) in self._names:
                        conversions.setdefault(target, Conversion(converter, target)).inputs[stored] = pattern
                    break
            if names[stored] not in self._names and self.in_model(stored) in self._names:
                names[stored] = self.in_model(stored)
        return names, list(conversions.values())

    def write(self, names: Iterable[str]) -> dict[str, str]:
        """The name under which transformers would save each, or the model's own if that would not be read back."""
        reverse = [rule.reverse_transform() for rule in self._writing]
        stored = {name: _renamed(name, reverse) for name in sorted(names, key=dot_natural_key)}
        read_back, conversions = self.read(stored.values())
        converted = {each for conversion in conversions if not conversion.stacks_experts for each in conversion.inputs}
        return {
            name: each if read_back[each] == name and each not in converted else name for name, each in stored.items()
        }

    def stacks(self, name: str, pieces: list[str]) -> bool:
        """Whether transformers itself makes the stack `name` of these single experts."""
        _, conversions = self.read(self.write(pieces).values())
        return [(each.target, len(each.inputs)) for each in conversions if each.stacks_experts] == [(name, len(pieces))]

    def in_model(self, name: str) -> str:
        """The checkpoint may be that of a base model and the model have a head, or the reverse."""
        prefix, children = self._model.base_model_prefix, upstream.children_of(self._model)
        bare, prefixed = name.removeprefix(f"{prefix}."), f"{prefix}.{name}"
        if found := next((each for each in (name, bare, prefixed) if each in self._names), None):
            return found
        return name if name.partition(".")[0] in children else prefixed if prefix in children else bare


def _renamed(name: str, renamings: list[Any]) -> str:
    for renaming in renamings:
        name = renaming.rename_source_key(name)[0]
    return name
