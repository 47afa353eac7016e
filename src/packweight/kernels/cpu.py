"""The C++ kernels, called directly with addresses: a registered operator would cost more than a small layer."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.gguf.grids import grid
from packweight.formats.layout import parse_layout
from packweight.formats.matrix import PackedMatrix
from packweight.kernels.backends import CPU_PATHS, VARIABLE, forced_path
from packweight.kernels.memory import weight_memory
from packweight.kernels.precision import is_exact
from packweight.native import native_module

native = native_module("_kernels")

TYPE_NUMBERS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

if (_forced := forced_path()) in CPU_PATHS:
    if _forced not in native.paths():
        raise PackweightError(f"{VARIABLE}={_forced}, but this CPU can only run: {', '.join(native.paths())}")
    native.use_path(_forced)


def path() -> str:
    """The instruction set in use."""
    return native.path()


@functools.lru_cache(maxsize=4096)
def _native_layout(text: str) -> Any:
    layout = parse_layout(text)
    if layout.codes.startswith(("iq1", "iq2", "iq3")):
        points = grid(layout.codes.replace("iq1_m", "iq1_s")).contiguous()
        native.set_grid(layout.codes, points.data_ptr(), points.numel())
    return native.Layout(layout)


def handle(matrix: PackedMatrix) -> Any:
    """The matrix as C++ sees it. It holds addresses, so the caller keeps the matrix alive."""
    rows, shared = matrix.rows, matrix.shared
    shared_address = 0 if shared is None else shared.data_ptr()
    return native.Matrix(_native_layout(matrix.layout.text), rows.data_ptr(), shared_address, rows.shape[-2])


def _experts(matrix: PackedMatrix) -> int:
    return math.prod(matrix.rows.shape[:-2])


def arrange(matrix: PackedMatrix, tiled: bool) -> PackedMatrix:
    rows = weight_memory(matrix.rows.shape) if tiled else torch.empty_like(matrix.rows)
    native.rearrange(handle(matrix), _experts(matrix), rows.data_ptr())
    return PackedMatrix(replace(matrix.layout, tiled=tiled), rows, matrix.shared)


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    result = matrix.rows.new_empty(matrix.shape, dtype=dtype)
    native.dequantize(handle(matrix), _experts(matrix), result.data_ptr(), TYPE_NUMBERS[dtype])
    return result


def gather(matrix: PackedMatrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    result = ids.new_empty((ids.shape[0], matrix.layout.columns), dtype=dtype)
    native.gather(handle(matrix), ids.data_ptr(), ids.shape[0], result.data_ptr(), TYPE_NUMBERS[dtype])
    return result


def _output(x: Tensor, matrix: PackedMatrix, transposed: bool) -> Tensor:
    return x.new_empty((x.shape[0], matrix.layout.columns if transposed else matrix.rows.shape[-2]))


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, transposed: bool) -> Tensor:
    y = _output(x, matrix, transposed)
    bias_address = 0 if bias is None else bias.data_ptr()
    type_number = TYPE_NUMBERS[x.dtype]
    native.linear(
        handle(matrix), x.data_ptr(), y.data_ptr(), bias_address, type_number, x.shape[0], transposed, is_exact()
    )
    return y.add_(bias) if transposed and bias is not None else y


def grouped_linear(x: Tensor, matrix: PackedMatrix, m_sizes: Tensor, transposed: bool) -> Tensor:
    y = _output(x, matrix, transposed)
    operands = x.data_ptr(), y.data_ptr(), TYPE_NUMBERS[x.dtype], x.shape[0]
    native.grouped_linear(handle(matrix), *operands, m_sizes.data_ptr(), m_sizes.shape[0], transposed, is_exact())
    return y
