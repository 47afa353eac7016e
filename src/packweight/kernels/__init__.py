"""Operations on packed matrices. This is the one place that checks dtypes, devices and sizes before a kernel runs.

Back ends receive contiguous, non-empty operands and no spare columns. Nothing here records gradients.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.matrix import PackedMatrix
from packweight.kernels import replay
from packweight.kernels.backends import backend_for

COMPUTE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def arrange(matrix: PackedMatrix, tiled: bool) -> PackedMatrix:
    """The same weight in tiles, which kernels read fastest, or in plain rows, which files and row operations use."""
    if matrix.layout.tiled == tiled:
        return matrix
    if matrix.rows.is_meta or not matrix.rows.numel():
        return replace(matrix, layout=replace(matrix.layout, tiled=tiled))
    if matrix.layout.spare_columns:
        return replace(arrange(matrix.widened(), tiled), layout=replace(matrix.layout, tiled=tiled))
    return backend_for(matrix.rows.device.type).arrange(matrix, tiled)


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    _check_dtype(dtype)
    if matrix.rows.is_meta or not matrix.rows.numel():
        return matrix.rows.new_empty(matrix.shape, dtype=dtype)
    if matrix.layout.spare_columns:
        return _trimmed(dequantize(matrix.widened(), dtype), matrix)
    return backend_for(matrix.rows.device.type).dequantize(matrix, dtype)


def gather(matrix: PackedMatrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The decoded rows `ids`, as [*ids.shape, columns]."""
    _check_dtype(dtype)
    _check_matrix(matrix, 2, ids)
    _check_integers(ids, "row numbers")
    flat, (rows, columns) = ids.reshape(-1).long().contiguous(), matrix.shape
    if ids.is_meta or not flat.numel():
        return ids.new_empty((*ids.shape, columns), dtype=dtype)
    if matrix.layout.spare_columns:
        return _trimmed(gather(matrix.widened(), ids, dtype), matrix)
    if ids.is_cpu or not rows:
        for extreme in map(int, flat.aminmax()):
            if not 0 <= extreme < rows:
                raise PackweightError(f"index {extreme} is outside a packed table of {rows} rows")
    else:  # looking would wait for the device, so torch's own assertion checks them there
        matrix.rows[:, 0].index_select(0, flat)
    return backend_for(ids.device.type).gather(matrix, flat, dtype).view(*ids.shape, columns)


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`x @ W.T + bias`, or `x @ W + bias` when transposed, in the dtype of x."""
    if not transposed and (repeated := replay.repeat(x, matrix, bias)) is not None:
        return repeated
    _check_matrix(matrix, 2, x)
    inputs, outputs = _check_input(x, matrix, transposed)
    if bias is not None:
        if bias.shape != (outputs,) or bias.device != x.device:
            raise PackweightError(
                f"the bias should have shape [{outputs}] on {x.device}, not {list(bias.shape)} on {bias.device}"
            )
        bias = bias.to(x.dtype).contiguous()
    if x.is_meta or not x.numel() or not outputs:
        zeros = x.new_zeros(*x.shape[:-1], outputs)
        return zeros if bias is None else zeros + bias
    if matrix.layout.spare_columns:
        if not transposed:
            return linear(_padded(x, matrix), matrix.widened(), bias)
        return _trimmed(linear(x, matrix.widened(), None if bias is None else _padded(bias, matrix), True), matrix)
    flat = x.reshape(-1, inputs).contiguous()
    return backend_for(x.device.type).linear(flat, matrix, bias, transposed).view(*x.shape[:-1], outputs)


def grouped_linear(x: Tensor, matrix: PackedMatrix, m_sizes: Tensor, transposed: bool = False) -> Tensor:
    """The linear product of each expert with its `m_sizes[expert]` consecutive rows of x."""
    _check_matrix(matrix, 3, x)
    _, outputs = _check_input(x, matrix, transposed)
    _check_integers(m_sizes, "m_sizes")
    if x.dim() != 2 or m_sizes.shape != matrix.shape[:1]:
        raise PackweightError(
            f"{matrix.shape[0]} experts take a 2-D input and one count each, "
            f"not an input of shape {list(x.shape)} and m_sizes of shape {list(m_sizes.shape)}"
        )
    if m_sizes.is_cpu:  # on an accelerator, looking would synchronise; its kernels clamp instead
        check_counts(m_sizes.tolist(), len(x))
    if x.is_meta or not x.numel() or not matrix.rows.numel():
        return x.new_zeros(len(x), outputs)
    if matrix.layout.spare_columns:
        y = grouped_linear(x if transposed else _padded(x, matrix), matrix.widened(), m_sizes, transposed)
        return _trimmed(y, matrix) if transposed else y
    m_sizes = m_sizes.to(x.device, torch.int64).contiguous()
    return backend_for(x.device.type).grouped_linear(x.contiguous(), matrix, m_sizes, transposed)


def check_counts(counts: list[int], rows: int) -> None:
    if min(counts, default=0) < 0 or sum(counts) != rows:
        raise PackweightError(f"m_sizes must be counts that add up to the input's {rows} rows, not {counts}")


def _padded(x: Tensor, matrix: PackedMatrix) -> Tensor:
    return F.pad(x, (0, matrix.layout.spare_columns))


def _trimmed(y: Tensor, matrix: PackedMatrix) -> Tensor:
    return y[..., : matrix.layout.columns].contiguous()


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in COMPUTE_DTYPES:
        raise PackweightError(f"packed weights compute in float32, float16 or bfloat16, not {dtype}")


def _check_integers(tensor: Tensor, what: str) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise PackweightError(f"{what} must be int32 or int64, not {tensor.dtype}")


def _check_matrix(matrix: PackedMatrix, dimensions: int, operand: Tensor) -> None:
    if matrix.rows.dim() != dimensions:
        raise PackweightError(f"this operation needs a {dimensions}-D weight, not one of shape {list(matrix.shape)}")
    if matrix.rows.device != operand.device:
        raise PackweightError(f"the packed weight is on {matrix.rows.device} but its input is on {operand.device}")


def _check_input(x: Tensor, matrix: PackedMatrix, transposed: bool) -> tuple[int, int]:
    """The product's numbers of inputs and outputs."""
    _check_dtype(x.dtype)
    rows, columns = matrix.rows.shape[-2], matrix.layout.columns
    inputs, outputs = (rows, columns) if transposed else (columns, rows)
    if not x.dim() or x.shape[-1] != inputs:
        raise PackweightError(
            f"an input of shape {list(x.shape)} does not fit a packed weight of shape {list(matrix.shape)}: "
            f"its last dimension should be {inputs}"
        )
    return inputs, outputs
