"""Notices, within microseconds, that a model is no longer the one that was described."""

import weakref
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from packweight.tensor import PackedTensor

_parts_of = attrgetter("_contents.parts")


class Watch:
    """Compares through `map` and list equality, which run in C: a loop over a few hundred modules in Python would take
    a tenth of a small model's step. It keeps no weight alive, and calls `on_loss` when one goes, so that an id that it
    knows never comes to mean another object.
    """

    def __init__(self, roots: tuple[nn.Module, ...], on_loss: Callable[[Any], None]) -> None:
        modules = [module for root in roots for module in root.modules()]
        self._roots = list(map(id, roots))
        self._attributes = [vars(module) for module in modules]
        self._attributes_then = [dict(attributes) for attributes in self._attributes]
        self._children = [module._modules for module in modules if module._modules]
        self._parameters = [module._parameters for module in modules if module._parameters]
        self._hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self._hooks += [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        members = self._members()
        self._ids = list(map(id, members))
        self._packed = [index for index, member in enumerate(members) if isinstance(member, PackedTensor)]
        self._dense = [index for index, member in enumerate(members) if type(member) in (nn.Parameter, Tensor)]
        matrices = self._matrices(members)
        self._places = self._places_of(members, matrices)
        self._references = [weakref.ref(each, on_loss) for each in (*modules, *matrices)]

    def _members(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._children + self._parameters)))

    def _matrices(self, members: list[Any]) -> list[Any]:
        return list(chain.from_iterable(map(_parts_of, map(members.__getitem__, self._packed))))

    def _places_of(self, members: list[Any], matrices: list[Any]) -> list[Any]:
        dense = list(map(members.__getitem__, self._dense))
        return [*map(id, matrices), *map(Tensor.data_ptr, dense), *map(attrgetter("dtype", "shape"), dense)]

    def unchanged(self, roots: tuple[nn.Module, ...]) -> list[Any] | None:
        """The weights, to be held while their addresses are in use, or None if anything has changed."""
        if list(map(id, roots)) != self._roots:
            return None
        members = self._members()
        try:
            if list(map(id, members)) != self._ids or self._attributes != self._attributes_then:
                return None
            matrices = self._matrices(members)
        except (AttributeError, RuntimeError):  # a weight changed its class, or an attribute is another tensor
            return None
        return members + matrices if self._places_of(members, matrices) == self._places else None

    def has_hooks(self) -> bool:
        """transformers' own hooks stay on after `output_hidden_states`, but do nothing unless it is asked for again."""
        hooks = chain.from_iterable(each.values() for each in filter(None, self._hooks))
        return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)
