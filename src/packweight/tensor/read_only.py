"""What stands in for a view that cannot stay packed, such as `weight[:, 0]`."""

import copy
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.upstream import is_alias_of, make_subclass, tree_leaves, tree_map_only, without_subclass_functions

_ASSIGNMENTS = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "ifloordiv", "imod", "ipow")}
_NO_WRITES = {"requires_grad_", "detach_", "share_memory_"}


class ReadOnlyView(Tensor):
    """Dense values where the caller expects a view. A write would not reach the weight, so it raises.

    Views of it are read-only too. Every other result is a plain tensor, and a parameter made from it is writable.
    """

    _is_param = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(_is_guarded, tree_leaves(_written(func, args, kwargs)))):
            raise PackweightError(
                "a write to this view of a packed weight would not reach the weight; "
                "change `weight.dequantize()` and `weight.copy_()` the result"
            )
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with without_subclass_functions():
            result = func(*args, **kwargs)
            if not args or not _is_guarded(args[0]):
                return result
            return tree_map_only(Tensor, lambda x: guard(x) if is_alias_of(x, args[0]) else x, result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> Tensor:
        values = self.detach().clone()
        return torch.nn.Parameter(values, self.requires_grad) if self._is_param else values


def guard(view: Tensor) -> Tensor:
    return view if type(view) is not Tensor else make_subclass(ReadOnlyView, view, view.requires_grad)


def _is_guarded(value: Any) -> bool:
    return isinstance(value, ReadOnlyView) and not value._is_param


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NO_WRITES
    if in_place or name in _ASSIGNMENTS or kwargs.get("inplace"):
        return args[:1] or kwargs.get("tensor")  # torch.nn.init passes it by name
    return kwargs.get("out")
