"""The Triton back end. This file picks a loop for each call; docs/gpu.md explains the choices."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.tiling import TILE_ROWS, arrange
from packweight.kernels import replay
from packweight.kernels.precision import is_exact
from packweight.kernels.triton.basis import change_basis
from packweight.kernels.triton.expand import BLOCK_COLUMNS, expand
from packweight.kernels.triton.experts import Groups
from packweight.kernels.triton.gemm import gemm
from packweight.kernels.triton.gemv import gemv
from packweight.kernels.triton.operands import Operand, operand
from packweight.kernels.triton.register_gemm import in_quad_order, register_gemm
from packweight.kernels.triton.skinny import SKINNY_TOKENS, Product, skinny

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
    if transposed:
        return _transposed(x, matrix, bias, _ONE_GROUP)
    out = x.new_empty(x.shape[0], matrix.rows.shape[0])
    product = functools.partial(project, out, x, (matrix,), (bias,), None)
    if _suits_vendor(x, _ONE_GROUP) or _has_rest(matrix):
        product()
    else:
        replay.record(product, out, x, matrix, bias)
    return out


def grouped_linear(x: Tensor, matrix: PackedMatrix, m_sizes: Tensor, transposed: bool) -> Tensor:
    if transposed:
        return _transposed(x, matrix, None, Groups(m_sizes))
    out = x.new_empty(x.shape[0], matrix.rows.shape[1])
    project(out, x, (matrix,), (None,), m_sizes)
    return out


def project(
    out: Tensor, x: Tensor, matrices: Sequence[PackedMatrix], biases: Sequence[Tensor | None], m_sizes: Tensor | None
) -> None:
    """Writes the products of `x` with several matrices side by side into `out`, which may have any float dtype.

    With `m_sizes`, the matrices are stacks of experts and a bias is [experts, rows]. Up to 16 tokens of a 16-bit type
    take one launch for all whole tiles, and one for each change of basis.
    """
    groups, exact, stop = Groups(m_sizes), is_exact(), 0
    together, in_order = [], functools.cache(in_quad_order)
    for stored, matrix, bias in zip(_stored_inputs(x, matrices, groups), matrices, biases, strict=True):
        start, stop = stop, stop + matrix.rows.shape[-2]
        if _suits_vendor(x, groups):
            _vendor_product(out[:, start:stop], stored, matrix, bias, transposed=False)
            continue
        for first, part, part_bias in _tiles_and_rest(matrix, bias):
            source, column = operand(part, exact), start + first
            if _suits_skinny(x, source, groups):
                together.append(Product(stored, source, part_bias, column))
                continue
            target, form = out[:, column : column + source.weight.rows], source.form
            if x.itemsize == 2 and form.whole_tiles and not form.is_bulky:
                register_gemm(target, in_order(stored, form.span), source, part_bias, groups)
            elif x.shape[0] <= max(1, groups.experts // 2):  # few experts will have a second token
                gemv(target, stored, source, part_bias, groups)
            else:
                gemm(target, stored, source, part_bias, groups, transposed=False)
    if together:
        skinny(out, together, groups)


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


def _is_stored(x: Tensor, layout: Layout) -> bool:
    """Whether the loops can read `x` as it is."""
    return not _has_basis(layout) and x.shape[1] == layout.stored_columns and x.data_ptr() % replay.VECTOR_BYTES == 0


def _stored_inputs(x: Tensor, matrices: Sequence[PackedMatrix], groups: Groups) -> Iterator[Tensor]:
    """`x` in each matrix's basis. Matrices with the same basis share it."""
    known: dict[tuple, Tensor] = {}
    for matrix in matrices:
        layout = matrix.layout
        basis = (layout.stored_columns, layout.rotation, layout.ordered and matrix)
        if basis not in known and not _is_stored(x, layout):
            known[basis] = x.new_empty(x.shape[0], layout.stored_columns)
            change_basis(known[basis], x, matrix, groups, to_stored=True)
        yield known.get(basis, x)


def _has_rest(matrix: PackedMatrix) -> bool:
    """Whether a few plain rows follow its tiles."""
    rows = matrix.rows.shape[-2]
    return matrix.layout.tiled and rows > TILE_ROWS and rows % TILE_ROWS > 0 and matrix.rows.dim() == 2


def _tiles_and_rest(matrix: PackedMatrix, bias: Tensor | None) -> Iterator[tuple[int, PackedMatrix, Tensor | None]]:
    """Each with its first row and its bias. The rest should not cost the tiles their wide loads."""
    if _has_rest(matrix):
        whole = matrix.rows.shape[0] // TILE_ROWS * TILE_ROWS
        for part in (slice(0, whole), slice(whole, None)):
            yield part.start, _some_rows(matrix, part), None if bias is None else bias[part]
    else:
        yield 0, matrix, bias


def _suits_skinny(x: Tensor, source: Operand, groups: Groups) -> bool:
    return x.itemsize == 2 and source.form.whole_tiles and x.shape[0] <= max(SKINNY_TOKENS, 12 * groups.experts)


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
