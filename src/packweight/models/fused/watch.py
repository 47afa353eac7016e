"""Notices that a model is no longer the one that was described."""

import weakref
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from packweight.native import native_module
from packweight.tensor import PackedTensor

_parts_of = attrgetter("_contents.parts")


class Watch:
    """A loop in Python over a few hundred modules would take a fifth of a small model's step, so the comparisons run
    in C. It keeps no module or packed weight alive, and calls `on_loss` when one goes, so that an address that it knows
    never comes to mean another object.
    """

    def __init__(self, roots: tuple[nn.Module, ...], config: Any, on_loss: Callable[[Any], None]) -> None:
        modules = [module for root in roots for module in root.modules()]
        hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        hooks += [each for module in modules for each in (module._forward_hooks, module._forward_pre_hooks)]
        # transformers' own hooks stay on after `output_hidden_states`, but do nothing unless it is asked for again.
        names = (getattr(hook, "__name__", "") for each in hooks for hook in each.values())
        self.has_hooks = any(name != "output_capturing_hook" for name in names)

        attributes = [vars(each) for each in (config, *modules)]
        members = [each for module in modules for each in (module._modules, module._parameters) if each]
        self._dicts = [*attributes, *members, *hooks]
        self._snapshot = native_module("_kernels").DictSnapshot(self._dicts)
        self._attribute_values = [list(each.values()) for each in attributes]  # keeps their addresses taken

        slots = [(each, name) for each in members for name, value in each.items() if isinstance(value, Tensor)]
        self._packed = _columns([slot for slot in slots if isinstance(getitem(*slot), PackedTensor)])
        self._dense = _columns([slot for slot in slots if not isinstance(getitem(*slot), PackedTensor)])
        self._roots = list(map(id, (config, *roots)))
        self._config = config  # keeps its address taken
        parts, dense = self._weights()
        self._places = _places(parts, dense)
        self._references = [weakref.ref(each, on_loss) for each in chain(modules, *parts)]

    def _weights(self) -> tuple[list[Any], list[Tensor]]:
        return list(map(_parts_of, map(getitem, *self._packed))), list(map(getitem, *self._dense))

    def unchanged(self, roots: tuple[nn.Module, ...], config: Any) -> Any:
        """The weights, to be held while their addresses are in use, or None if anything has changed."""
        if list(map(id, (config, *roots))) != self._roots or not self._snapshot.holds():
            return None
        try:
            weights = self._weights()
        except AttributeError:  # Module.to has swapped a dense tensor into a packed one's place
            return None
        return weights if _places(*weights) == self._places else None


def _columns(slots: list[tuple[Any, str]]) -> tuple[list[Any], list[str]]:
    return [owner for owner, _ in slots], [name for _, name in slots]


def _places(parts: list[Any], dense: list[Tensor]) -> list[Any]:
    # Packed bytes are never written to, but sharing them with another process moves them.
    matrices = list(chain(*parts))
    tables = [matrix.shared for matrix in matrices if matrix.shared is not None]
    addresses = map(Tensor.data_ptr, chain(map(attrgetter("rows"), matrices), tables, dense))
    return [*map(id, matrices), *addresses, *map(attrgetter("dtype", "nbytes"), dense)]
