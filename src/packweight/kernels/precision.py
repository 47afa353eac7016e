"""Whether kernels may round activations to 8 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from packweight.errors import PackweightError

_exact = ContextVar("packweight_exact", default=False)
is_exact = _exact.get


@contextmanager
def precision(mode: str) -> Iterator[None]:
    """Within the block, on this thread, "exact" keeps activations as they are; "fast", the default, rounds them."""
    if mode not in ("exact", "fast"):
        raise PackweightError(f"unknown precision {mode!r}; use 'exact' or 'fast'")
    token = _exact.set(mode == "exact")
    try:
        yield
    finally:
        _exact.reset(token)
