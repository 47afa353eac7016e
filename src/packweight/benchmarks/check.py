"""This machine's kernels against the reference decoders, for every kind of weight and every operation."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from packweight import kernels
from packweight.formats.matrix import PackedMatrix
from packweight.formats.synthetic import random_matrix
from packweight.kernels import reference
from packweight.kernels.precision import precision

_EXACT_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_FAST_TOLERANCE = 2e-2
_SHAPE = (3, 83, 768)  # five whole tiles and a ragged one
_INPUT_ROWS = (1, 5, 70)  # one for each of the loops that the number of rows selects
_M_SIZES = ((1, 0, 1), (37, 0, 2))


@dataclass(frozen=True)
class Outcome:
    operation: str
    case: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # never for NaN


def _cases(stack: PackedMatrix, dense: Tensor, dtype: torch.dtype) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """Each operation, a description of its input, its result, and the result in float64 from the dense weights."""
    matrix, weight, device = stack.expert(0), dense[0], stack.rows.device
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    yield "dequantize", "all rows", kernels.dequantize(stack, dtype), dense
    ids = torch.tensor([len(weight) - 1, 0, 17, 17])
    yield "gather", "4 rows", kernels.gather(matrix, ids.to(device), dtype), weight[ids]
    for transposed in (False, True):
        operands = dense if transposed else dense.mT
        inputs, outputs = operands.shape[1:]
        for rows in _INPUT_ROWS:
            x, bias = random(rows, inputs), random(outputs)
            got = kernels.linear(x.to(device), matrix, bias.to(device), transposed)
            yield "transposed" if transposed else "linear", f"{rows} rows", got, x.double() @ operands[0] + bias
        for counts in _M_SIZES:
            x = random(sum(counts), inputs)
            got = kernels.grouped_linear(x.to(device), stack, torch.tensor(counts, device=device), transposed)
            expected = torch.cat([part @ w for part, w in zip(x.double().split(list(counts)), operands, strict=True)])
            yield "grouped", f"{'transposed, ' * transposed}m_sizes {counts}", got, expected


def check_kind(kind: str, device: torch.device) -> Iterator[Outcome]:
    plain = random_matrix(kind, _SHAPE)
    dense = reference.dequantize(plain, torch.float32).double()
    for tiled in (False, True):
        shared = None if plain.shared is None else plain.shared.to(device)
        stack = kernels.arrange(replace(plain, rows=plain.rows.to(device), shared=shared), tiled)
        wrong = stack.rows.cpu() != (reference.arrange(plain, True) if tiled else plain).rows
        arrangement = "tiled" if tiled else "plain"
        yield Outcome("arrange", arrangement, float(wrong.double().mean()), 0.0)
        for mode, dtype in itertools.product(("exact", "fast"), kernels.COMPUTE_DTYPES):
            with precision(mode):
                results = list(_cases(stack, dense, dtype))
            for operation, case, got, expected in results:
                rounds_inputs = mode == "fast" and operation not in ("dequantize", "gather")
                yield Outcome(
                    operation,
                    f"{case}, {arrangement}, {mode}, {dtype}",
                    float((got.cpu().double() - expected).norm() / expected.norm()),
                    _FAST_TOLERANCE if rounds_inputs else _EXACT_TOLERANCE[dtype],
                )
