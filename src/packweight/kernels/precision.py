"""Whether kernels may round activations to 8 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from packweight import upstream
from packweight.errors import PackweightError

_exact: ContextVar[bool | None] = ContextVar("packweight_exact", default=None)
# Autograd's threads get no context variables from the caller of `backward`, but they do get the dispatch keys that it
# excludes. No tensor has this key, so excluding it does nothing else. It has to rank below the Python key, since torch
# excludes all above that during __torch_dispatch__.
_MARK = upstream.dispatch_key("FPGA")


def is_exact() -> bool:
    exact = _exact.get()
    if exact is None:
        return upstream.is_in_backward() and upstream.is_dispatch_key_excluded(_MARK)
    return exact


@contextmanager
def precision(mode: str) -> Iterator[None]:
    """Within the block, "exact" keeps activations as they are; "fast", the default, rounds them.

    It holds on this thread, and for a backward pass that the block starts, on whichever threads that runs.

    Args:
        mode: "exact" or "fast".

    Example:
        >>> with pw.precision("exact"):
        ...     logits = model(torch.tensor([[1]])).logits
    """
    if mode not in ("exact", "fast"):
        raise PackweightError(f"unknown precision {mode!r}; use 'exact' or 'fast'")
    outer, token = is_exact(), _exact.set(mode == "exact")
    upstream.exclude_dispatch_key(_MARK, mode == "exact")
    try:
        yield
    finally:
        _exact.reset(token)
        upstream.exclude_dispatch_key(_MARK, outer)
