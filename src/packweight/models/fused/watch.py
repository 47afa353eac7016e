"""Notices that a model is no longer the one that was described."""

import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

from torch import Tensor, nn

from packweight.native import native_module
from packweight.tensor import PackedTensor
from packweight.upstream import buffers_of, children_of, forward_hook_tables, parameters_of

_parts_of = attrgetter("_contents.parts")
_MODULE_TABLES = vars(nn.Module()).keys()


def have_hooks(modules: Iterable[nn.Module]) -> bool:
    """transformers' own hooks stay on after `output_hidden_states`, but do nothing unless it is asked for again."""
    hooks = (hook for table in forward_hook_tables(modules) for hook in table.values())
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)


class _DictSnapshot:
    def __init__(self, dicts: list[Any]) -> None:
        self._dicts = dicts
        self._addresses = self._read()

    def _read(self) -> list[int]:
        return [*map(len, self._dicts), *map(id, chain(*self._dicts, *map(dict.values, self._dicts)))]

    def holds(self) -> bool:
        return self._read() == self._addresses


class Watch:
    """Over a decoder's own attributes, its config, and some of its children with all below them.

    A loop in Python over a few hundred modules would take a fifth of a small model's step, so the comparisons run in C.
    The `native` ones never touch the objects, which a step on the CPU has just pushed out of the caches.

    It calls `on_loss` when a module or a packed weight goes, so that an address that it knows never comes to mean
    another object, and so that what was described can be freed.
    """

    def __init__(self, decoder: Any, children: list[nn.Module], on_loss: Callable[[Any], None], native: bool) -> None:
        below = [module for child in children for module in child.modules()]
        modules = [decoder, *below]
        self.has_hooks = have_hooks(below)

        attributes = [vars(each) for each in (decoder.config, *modules)]
        # peft changes an adapter's scale and its list of merged adapters in place.
        values = [value for each in attributes for name, value in each.items() if name not in _MODULE_TABLES]
        attributes += [value for value in values if type(value) is dict]
        self._lists = [value for value in values if type(value) is list]
        self._list_contents = [value.copy() for value in self._lists]
        tables = (table(module) for module in modules for table in (children_of, parameters_of, buffers_of))
        members = [each for each in tables if each]
        self._dicts = [*attributes, *members, *forward_hook_tables(below)]
        self._snapshot = (native_module("_kernels").DictSnapshot if native else _DictSnapshot)(self._dicts)
        self._attribute_values = [list(each.values()) for each in attributes]  # keeps their addresses taken

        slots = [(each, name) for each in members for name, value in each.items() if isinstance(value, Tensor)]
        self._packed = _columns([slot for slot in slots if isinstance(getitem(*slot), PackedTensor)])
        self._dense = _columns([slot for slot in slots if not isinstance(getitem(*slot), PackedTensor)])
        self._places = self._find_places()
        self._references = [weakref.ref(each, on_loss) for each in chain(modules, *self._parts())]

    def _parts(self) -> Iterable[Any]:
        return map(_parts_of, map(getitem, *self._packed))

    def _find_places(self) -> list[Any]:
        # Packed bytes are never written to, but sharing them with another process moves them.
        matrices, dense = list(chain(*self._parts())), list(map(getitem, *self._dense))
        tables = [matrix.shared for matrix in matrices if matrix.shared is not None]
        addresses = map(Tensor.data_ptr, chain(map(attrgetter("rows"), matrices), tables, dense))
        return [*map(id, matrices), *addresses, *map(attrgetter("dtype", "nbytes"), dense)]

    def unchanged(self) -> bool:
        try:
            return self._snapshot.holds() and self._lists == self._list_contents and self._find_places() == self._places
        except AttributeError:  # Module.to has swapped a dense tensor into a packed one's place
            return False


def _columns(slots: list[tuple[Any, str]]) -> tuple[list[Any], list[str]]:
    return [owner for owner, _ in slots], [name for _, name in slots]
