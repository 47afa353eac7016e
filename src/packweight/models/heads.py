"""Puts another task's head on a stored model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from packweight.errors import PackweightError
from packweight.models.computed import initial_tensors
from packweight.models.configs import model_class
from packweight.models.folder.names import Skeleton


def with_new_head(
    tensors: Iterable[tuple[str, Tensor]], stored_config: Any, config: Any
) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors that the new class has, under its names, and then untrained ones for the rest."""
    if [model_class(config).__name__] != config.architectures:
        raise PackweightError(
            f"architectures names one class of a {config.model_type} model, not {config.architectures!r}"
        )
    old, new = Skeleton(stored_config), Skeleton(config)
    names = {name: new.rules.in_model(name) for name in old.shapes}
    names = {name: renamed for name, renamed in names.items() if new.shapes.get(renamed) == old.shapes[name]}
    for name, tensor in tensors:
        if name in names or name not in old.shapes:  # what is unknown is reported later
            yield names.get(name, name), tensor
    known = {*names.values(), *new.tied}
    yield from initial_tensors(new.model, [name for name in new.shapes if name not in known]).items()
