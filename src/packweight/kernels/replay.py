"""Repeating the launches of a matrix's last product, because choosing them takes longer than a small product does."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from packweight.formats.matrix import PackedMatrix
from packweight.kernels.precision import is_exact

# Kernels are compiled for addresses that are, or are not, multiples of this.
VECTOR_BYTES = 16
_OPERANDS = 3  # a kernel's output, its input and perhaps its bias come first


class _Step(NamedTuple):
    start: Callable[..., Any]
    slots: tuple[
        tuple[int, bool], ...
    ]  # for each operand, its place among a call's tensors and whether it is in a tuple
    rest: tuple


class _Product(NamedTuple):
    call: tuple
    rows: int
    scratch: tuple[tuple, ...]  # shapes and dtypes
    steps: tuple[_Step, ...]
    owner: weakref.ref  # removes this entry with the matrix


_last: dict[int, _Product] = {}
_launches: ContextVar[list | None] = ContextVar("packweight_launches", default=None)


def _describe(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> tuple:
    """All that the checks and the launches of a product depend on."""
    return (
        is_exact(),
        matrix.rows.data_ptr(),
        matrix.shared is not None and matrix.shared.data_ptr(),
        _traits(x),
        bias is not None and (bias.dim(), _traits(bias)),
    )


def _traits(x: Tensor) -> tuple:
    return x.shape[-1:], x.numel(), x.dtype, x.device, x.is_contiguous(), x.data_ptr() % VECTOR_BYTES


def repeat(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor | None:
    """`x @ W.T + bias`, if the matrix's last product was like this one."""
    last = _last.get(id(matrix))
    if last is None or last.call != _describe(x, matrix, bias):
        return None
    tensors = [x.new_empty((*x.shape[:-1], last.rows)), x, bias]
    for shape, dtype in last.scratch:
        tensors.append(x.new_empty(shape, dtype=dtype))
    for start, slots, rest in last.steps:
        start(*[(tensors[slot],) if wrapped else tensors[slot] for slot, wrapped in slots], *rest)
    return tensors[0]


def note(start: Callable[..., Any], arguments: tuple) -> None:
    """A kernel was launched, and `start` does so again with arguments like these."""
    if (launches := _launches.get()) is not None:
        launches.append((start, arguments))


def record(product: Callable[[], None], out: Tensor, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> None:
    """Runs a product that does nothing but allocate scratch and launch kernels, on whole tensors."""
    launches: list[tuple[Callable[..., Any], tuple]] = []
    token = _launches.set(launches)
    try:
        product()
    finally:
        _launches.reset(token)
    known, scratch, steps = [out.data_ptr(), x.data_ptr(), None if bias is None else bias.data_ptr()], [], []
    if known[1] == known[2]:  # they could not be told apart
        return
    for start, arguments in launches:
        if arguments[0].data_ptr() not in known:
            known.append(arguments[0].data_ptr())
            scratch.append((arguments[0].shape, arguments[0].dtype))
        slots = []
        for argument in arguments[:_OPERANDS]:
            operand = argument[0] if type(argument) is tuple else argument
            if isinstance(operand, Tensor):
                slots.append((known.index(operand.data_ptr()), operand is not argument))
        steps.append(_Step(start, tuple(slots), arguments[len(slots) :]))
    key, forget = id(matrix), _last.pop
    owner = weakref.ref(matrix, lambda _: forget(key, None))
    _last[key] = _Product(_describe(x, matrix, bias), out.shape[1], tuple(scratch), tuple(steps), owner)
