"""The Triton back end. This file picks a loop for each call; docs/gpu.md explains the choices."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.tiling import TILE_ROWS, arrange
from packweight.kernels.precision import is_exact
from packweight.kernels.triton.basis import change_basis
from packweight.kernels.triton.expand import BLOCK_COLUMNS, expand
from packweight.kernels.triton.experts import Groups
from packweight.kernels.triton.gemm import gemm
from packweight.kernels.triton.gemv import gemv
from packweight.kernels.triton.operands import VECTOR_BYTES, operand
from packweight.kernels.triton.skinny import SKINNY_TOKENS, skinny

__all__ = ["arrange", "dequantize", "gather", "grouped_linear", "linear", "project"]

# From here on, decoding a weight once into memory should cost less than decoding it for every tile of tokens.
VENDOR_TOKENS = 512
SCRATCH_BYTES = 128 << 20

_ONE_GROUP = Groups()


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    out = matrix.rows.new_empty(matrix.shape, dtype=dtype)
    if out.dim() == 2:
        _decode_into(out, matrix, None)
    else:
        for expert in range(len(out)):
            _decode_into(out[expert], matrix.expert(expert), None)
    return out


def gather(matrix: PackedMatrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    out = matrix.rows.new_empty(len(ids), matrix.layout.columns, dtype=dtype)
    _decode_into(out, matrix, ids)
    return out


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, transposed: bool) -> Tensor:
    return (_transposed if transposed else _forward)(x, matrix, bias, _ONE_GROUP)


def grouped_linear(x: Tensor, matrix: PackedMatrix, m_sizes: Tensor, transposed: bool) -> Tensor:
    return (_transposed if transposed else _forward)(x, matrix, None, Groups(m_sizes))


def project(
    out: Tensor, x: Tensor, matrices: Sequence[PackedMatrix], biases: Sequence[Tensor | None], m_sizes: Tensor | None
) -> None:
    """Writes the products of `x` with several matrices side by side into `out`, which may have any float dtype.

    With `m_sizes`, the matrices are stacks of experts and a bias is [experts, rows].
    """
    start = 0
    for matrix, bias in zip(matrices, biases, strict=True):
        stop = start + matrix.rows.shape[-2]
        _forward_into(out[:, start:stop], x, matrix, bias, Groups(m_sizes))
        start = stop


def _has_basis(layout: Layout) -> bool:
    return layout.ordered or layout.rotation > 0


def _some_rows(matrix: PackedMatrix, rows: slice) -> PackedMatrix:
    return PackedMatrix(matrix.layout, matrix.rows[rows], matrix.shared)


def _chunks(count: int, bytes_each: int, multiple: int) -> Iterator[slice]:
    step = max(1, SCRATCH_BYTES // bytes_each // multiple) * multiple
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _decode_into(out: Tensor, matrix: PackedMatrix, ids: Tensor | None) -> None:
    if not _has_basis(matrix.layout):
        expand(out, matrix, ids)
        return
    columns = matrix.layout.stored_columns
    for rows in _chunks(len(out), 4 * columns, TILE_ROWS):
        stored = out.new_empty(rows.stop - rows.start, columns, dtype=torch.float32)
        expand(stored, _some_rows(matrix, rows)) if ids is None else expand(stored, matrix, ids[rows])
        change_basis(out[rows], stored, matrix, _ONE_GROUP, to_stored=False)
        del stored


def _suits_vendor(x: Tensor, groups: Groups) -> bool:
    # torch's own settings may allow TF32, which exact float32 does not.
    return x.shape[0] >= VENDOR_TOKENS and groups.m_sizes is None and not (x.dtype == torch.float32 and is_exact())


def _vendor_product(out: Tensor, x: Tensor, matrix: PackedMatrix, bias: Tensor | None, transposed: bool) -> None:
    """Decodes the weights of some outputs at a time, so that no sum is rounded halfway."""
    inputs = x.shape[1]
    for part in _chunks(out.shape[1], inputs * x.itemsize, BLOCK_COLUMNS if transposed else TILE_ROWS):
        if transposed:
            dense = x.new_empty(inputs, part.stop - part.start)
            expand(dense, matrix, first_column=part.start)
        else:
            dense = x.new_empty(part.stop - part.start, inputs).T
            expand(dense.T, _some_rows(matrix, part))
        target = out[:, part] if out.dtype == x.dtype else x.new_empty(len(x), dense.shape[1])
        if bias is None:
            torch.mm(x.detach(), dense, out=target)
        else:
            torch.addmm(bias.detach()[part].to(x.dtype), x.detach(), dense, out=target)
        if out.dtype != x.dtype:
            out[:, part] = target
        del dense  # the next part reuses its memory


def _forward(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, groups: Groups) -> Tensor:
    out = x.new_empty(x.shape[0], matrix.rows.shape[-2])
    _forward_into(out, x, matrix, bias, groups)
    return out


def _forward_into(out: Tensor, x: Tensor, matrix: PackedMatrix, bias: Tensor | None, groups: Groups) -> None:
    layout, rows = matrix.layout, matrix.rows.shape[-2]
    if _has_basis(layout) or layout.columns < layout.stored_columns or x.data_ptr() % VECTOR_BYTES:
        stored = x.new_empty(x.shape[0], layout.stored_columns)
        change_basis(stored, x, matrix, groups, to_stored=True)
        x = stored
    whole = rows // TILE_ROWS * TILE_ROWS
    if _suits_vendor(x, groups):
        _vendor_product(out, x, matrix, bias, transposed=False)
    elif layout.tiled and 0 < whole < rows and groups.m_sizes is None:
        for part in (slice(whole), slice(whole, rows)):  # a few plain rows should not cost the tiles their wide loads
            _fused_forward(out[:, part], x, _some_rows(matrix, part), None if bias is None else bias[part], groups)
    else:
        _fused_forward(out, x, matrix, bias, groups)


def _fused_forward(out: Tensor, x: Tensor, matrix: PackedMatrix, bias: Tensor | None, groups: Groups) -> None:
    source, tokens = operand(matrix, is_exact()), x.shape[0]
    if x.itemsize == 2 and source.form.whole_tiles and tokens <= max(SKINNY_TOKENS, 4 * groups.experts):
        skinny(out, x, source, bias, groups)
    elif tokens <= max(1, groups.experts // 2):  # few experts will have a second token
        gemv(out, x, source, bias, groups)
    else:
        gemm(out, x, source, bias, groups, transposed=False)


def _transposed(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, groups: Groups) -> Tensor:
    layout, exact = matrix.layout, is_exact()
    has_basis = _has_basis(layout)
    product = x.new_empty(x.shape[0], layout.stored_columns if has_basis else layout.columns)
    early_bias = None if has_basis else bias
    if _suits_vendor(x, groups):
        _vendor_product(product, x, matrix, early_bias, transposed=True)
    else:
        gemm(product, x, operand(matrix, exact), early_bias, groups, transposed=True)
    if not has_basis:
        return product
    out = x.new_empty(x.shape[0], layout.columns)
    change_basis(out, product, matrix, groups, to_stored=False)
    return out if bias is None else out.add_(bias.detach())
