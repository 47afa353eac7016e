"""Each type's products on the CPU through `F.linear`, beside libggml's on the same bytes."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.benchmarks.child import Call, in_child
from packweight.benchmarks.ggml import GgmlSide
from packweight.benchmarks.machine import cpu_limits, last_level_cache_bytes
from packweight.benchmarks.timing import Rates, compare, seconds_per_call
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.formats.matrix import PackedMatrix
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.tensor import PackedTensor, grouped_linear

DENSE = "dense float32"
_DISTINCT_ROWS = 256  # drawing more random rows would take longer than timing them
_CACHES_IN_A_ROTATION = 4
_LARGEST_ROTATION = 2 << 30
_GROUPED_KIND = "q4_k"


@dataclass(frozen=True)
class Sizes:
    gemv: tuple[int, int] = (4096, 4096)
    gemm: tuple[int, int] = (2048, 2048)
    gemm_rows: tuple[int, ...] = (256, 1024)
    experts: tuple[int, int, int] = (64, 768, 2048)
    active_experts: int = 8
    rotation_bytes: int = 0  # by default, several times the last-level cache


def choose_kinds(names: str | None) -> list[str]:
    """The kinds in a comma-separated list, where a format's name stands for all its variants."""
    chosen = []
    for name in (names or "").lower().replace(",", " ").split():
        matches = [name] if name in KINDS else [kind for kind in KINDS if kind.startswith(f"{name}_")]
        if not matches:
            raise PackweightError(f"unknown type {name!r}; the types are {', '.join(KINDS)}")
        chosen += matches
    return list(dict.fromkeys(chosen or KINDS))


def _matrix(kind: str, shape: tuple[int, ...]) -> PackedMatrix:
    *stack, outputs, columns = shape
    few = random_matrix(kind, (*stack, min(outputs, _DISTINCT_ROWS), columns))
    return replace(few, rows=few.rows[..., torch.arange(outputs) % _DISTINCT_ROWS, :].contiguous())


def _products(kind: str, shape: tuple[int, int], rows: int, rotation: int, peer: Call | None, rounds: int) -> Rates:
    """With a rotation, the bytes of weights read in a second. Without one, the operations in a second."""
    x = torch.randn(rows, shape[1])
    matrix = None if kind == DENSE else _matrix(kind, shape)
    first = torch.randn(shape) if matrix is None else PackedTensor([matrix]).tiled()
    copies = ceil_div(rotation, first.nbytes) or 1
    weights: list[Tensor] = [first, *(first.clone() for _ in range(copies - 1))]
    theirs = None
    if peer and matrix is not None and matrix.layout.scales == "none":
        data = matrix.rows.numpy().tobytes()
        if peer("prepare", kind, data, shape, copies, x.numpy().tobytes()):
            theirs = functools.partial(peer, "seconds")

    def multiply() -> None:
        for weight in weights:
            F.linear(x, weight)

    amount = copies * first.nbytes if rotation else 2 * rows * shape[0] * shape[1]
    return compare(amount, lambda: seconds_per_call(multiply), theirs, rounds)


def _grouped(sizes: Sizes, rounds: int) -> Rates:
    """Tokens a second through a stack of experts; the peer dequantizes each chosen expert and loops."""
    matrix = _matrix(_GROUPED_KIND, sizes.experts)
    stack = PackedTensor([matrix]).tiled()
    experts = [PackedTensor([stack.parts[0].expert(index)]) for index in range(len(stack))]
    x = torch.randn(sizes.active_experts, stack.shape[-1])
    choices = torch.randperm(len(stack)).view(-1, sizes.active_experts)
    counts = F.one_hot(choices, len(stack)).sum(dim=1).unbind()

    def grouped() -> None:
        for m_sizes in counts:
            grouped_linear(x, stack, m_sizes)

    def looped() -> None:
        for index in choices.flatten().tolist():
            F.linear(x[:1], experts[index].dequantize())

    return compare(len(choices), lambda: seconds_per_call(grouped), lambda: seconds_per_call(looped), rounds)


@torch.no_grad()
def measure_kernels(
    kinds: list[str], sizes: Sizes, with_peer: bool, rounds: int, report: Callable[[str, int, int], None]
) -> dict[str, Any]:
    """`gemv` rates are bytes of weights a second, and `gemm` rates are operations a second by the number of rows."""
    rotation = sizes.rotation_bytes or min(_CACHES_IN_A_ROTATION * last_level_cache_bytes(), _LARGEST_ROTATION)
    result: dict[str, Any] = {**cpu_limits(), "sizes": asdict(replace(sizes, rotation_bytes=rotation)), "types": {}}
    factory = functools.partial(GgmlSide, torch.get_num_threads())
    with in_child(factory) if with_peer else contextlib.nullcontext() as peer:
        for done, kind in enumerate([*kinds, DENSE]):
            report("timing kernels", done, len(kinds) + 1)
            result["types"][kind] = {
                "gemv": asdict(_products(kind, sizes.gemv, 1, rotation, peer, rounds)),
                "gemm": {rows: asdict(_products(kind, sizes.gemm, rows, 0, peer, rounds)) for rows in sizes.gemm_rows},
            }
    return result | {"grouped": {"type": _GROUPED_KIND, **asdict(_grouped(sizes, rounds))}}
