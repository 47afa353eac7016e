"""Instance attributes that take the place of a stock module's methods, and behave as bound methods do.

A bound method in the module's own attributes would be a cycle, and `del model` would then free nothing.
"""

import weakref
from typing import Any, ClassVar

from torch import nn

from packweight import upstream


class StandIn:
    name: ClassVar[str]  # of the method

    def __init__(self, module: nn.Module) -> None:
        self._class: Any = type(module)
        self.__doc__ = getattr(self._class, self.name, type(self)).__doc__
        self._attributes = attributes = vars(module)
        # The callback may run while Python exits, when this file's names are gone.
        self._module = weakref.ref(module, lambda _, remove=_remove_all: remove(attributes))  # type: ignore[misc]

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:  # as in `load().generate(ids)`, where only the stand-in is left by the time of the call
            module = self._class.__new__(self._class)
            vars(module).update(self._attributes)
            install(module, type(self))
        return module

    @property
    def __wrapped__(self) -> Any:
        """The stock method, also for whoever inspects the signature."""
        module = self.module
        return getattr(type(module), self.name).__get__(module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies a module's attributes, and stand-ins would run the original in the replica's place."""
        replica = getattr(self._class, upstream.REPLICATE)(self.module)
        _remove_all(vars(replica))
        return replica


class _Reduce(StandIn):
    """Gives a copy or an unpickled module stand-ins of its own."""

    name = "__reduce_ex__"

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        state = self.module.__getstate__()
        kinds = [type(each) for each in _remove_all(state) if not isinstance(each, _Reduce)]
        return rebuild, (type(self.module), kinds), state


def install(module: nn.Module, *kinds: type[StandIn]) -> None:
    """A method that the user has replaced is left alone."""
    attributes = vars(module)
    kinds += (_Reduce,)
    for kind in kinds:
        if kind.name not in attributes:
            attributes[kind.name] = stand_in = kind(module)
            attributes[upstream.REPLICATE] = stand_in.replicate


def rebuild(module_class: Any, kinds: list[type[StandIn]]) -> nn.Module:
    """Pickles name this function."""
    module = module_class.__new__(module_class)
    install(module, *kinds)
    return module


def _remove_all(
    attributes: dict[str, Any], kind: type[StandIn] = StandIn, replicate: str = upstream.REPLICATE
) -> list[StandIn]:
    attributes.pop(replicate, None)
    names = [name for name, value in attributes.items() if isinstance(value, kind) and value.name == name]
    return [attributes.pop(name) for name in names]
