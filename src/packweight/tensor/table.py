"""The table of operations on packed tensors. A handler returns NotImplemented for arguments that it cannot serve."""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

# Python-level functions, handled above autograd and autocast.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
# Operator overloads, or the names of operators, handled below them.
OPERATORS: dict[Any, Callable[..., Any]] = {}


def _registrar(table: dict[Any, Callable[..., Any]], keys: tuple[Any, ...]) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


def function(*functions: Any) -> Callable[[Handler], Handler]:
    return _registrar(FUNCTIONS, functions)


def operator(*overloads: Any) -> Callable[[Handler], Handler]:
    return _registrar(OPERATORS, overloads)
