"""Operations that select, join and regroup whole rows or whole blocks, and so stay packed."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.columns import cuts_cleanly, slice_columns
from packweight.formats.layout import ceil_div
from packweight.formats.matrix import map_bytes
from packweight.tensor.copies import alias
from packweight.tensor.packed import PackedTensor, is_packed, swap_last
from packweight.tensor.parts import (
    Parts,
    arrange,
    has_values,
    join_experts,
    join_rows,
    joined_shape,
    regroup,
    select_rows,
    slice_rows,
    unstack,
)
from packweight.tensor.table import operator

aten = torch.ops.aten


def _like(weight: PackedTensor, parts: Parts, stored: Sequence[int], cut: bool, flip: bool = False) -> PackedTensor:
    """A tensor with the dtype and transposition of `weight`. `stored` is its shape before that transposition."""
    transposed = weight.transposed != flip
    shape = swap_last(stored) if transposed else stored
    result = PackedTensor(regroup(parts, stored), shape, weight.dtype, transposed=transposed)
    result._is_cut = cut
    return result


def _stored_dim(weight: PackedTensor, dim: int) -> int:
    count = weight.dim()
    if not -count <= dim < count:
        raise IndexError(f"dimension {dim} is out of range for a weight of shape {list(weight.shape)}")
    dim %= count
    return 2 * count - 3 - dim if weight.transposed and dim >= count - 2 else dim


def _resized(shape: Sequence[int], dim: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _row_numbers(weight: PackedTensor, dim: int) -> Tensor | None:
    """The stored rows behind dimensions up to `dim`, with one more dimension for the rest; None if they share rows."""
    shape = weight._contents.shape
    rows_each, left_over = divmod(math.prod(shape[dim + 1 :]), weight.parts[0].layout.columns)
    if left_over:
        return None
    leading = (*shape[: dim + 1], rows_each)
    return torch.arange(math.prod(leading), device=weight.device).view(leading)


def _take(weight: PackedTensor, dim: int, ids: Tensor) -> Parts | None:
    """The parts of an index_select on a stored dimension."""
    held = weight._contents
    if held.regular and dim == len(held.shape) - 2:
        return select_rows(held.parts, ids)
    if held.regular and dim == len(held.shape) - 3:
        return [map_bytes(part, lambda data: data.index_select(0, ids)) for part in held.parts]
    numbers = _row_numbers(weight, dim)
    if numbers is None:
        return None
    return select_rows(join_rows(unstack(held.parts)), numbers.index_select(dim, ids).flatten())


def _narrow(weight: PackedTensor, dim: int, start: int, stop: int, step: int = 1) -> Parts | None:
    """The parts of a slice of a stored dimension: views where the bytes allow."""
    held = weight._contents
    if step == 1 and held.regular and dim == len(held.shape) - 2:
        return slice_rows(held.parts, start, stop)
    if step == 1 and held.regular and dim == len(held.shape) - 3:
        return [map_bytes(part, lambda data: data[start:stop]) for part in held.parts]
    values_each, columns = math.prod(held.shape[1:]), held.parts[0].layout.columns
    if step == 1 and dim == 0 and start * values_each % columns == 0:
        return slice_rows(unstack(held.parts), start * values_each // columns, ceil_div(stop * values_each, columns))
    return _take(weight, dim, torch.arange(start, stop, step, device=weight.device))


def counts_columns(weight: PackedTensor, dim: int) -> bool:
    return weight._contents.regular and _stored_dim(weight, dim) == weight.dim() - 1


def columns_of(weight: PackedTensor, start: int, stop: int) -> PackedTensor:
    parts = [arrange(slice_columns(arrange(part, False), start, stop), part.layout.tiled) for part in weight.parts]
    return _like(weight, parts, joined_shape(parts), cut=True)


@operator(aten.slice.Tensor)
def slice_(weight: PackedTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    by_columns, dim, shape = counts_columns(weight, dim), _stored_dim(weight, dim), weight._contents.shape
    wanted = range(shape[dim])[start:stop:step]
    if len(wanted) == shape[dim]:
        return alias(weight)
    if by_columns and step == 1 and all(cuts_cleanly(part.layout, wanted.start, wanted.stop) for part in weight.parts):
        return columns_of(weight, wanted.start, wanted.stop)
    parts = _narrow(weight, dim, wanted.start, max(wanted.start, wanted.stop), step)
    return NotImplemented if parts is None else _like(weight, parts, _resized(shape, dim, len(wanted)), cut=True)


@operator(aten.select.int)
def select(weight: PackedTensor, dim: int, index: int) -> Any:
    dim, shape = _stored_dim(weight, dim), weight._contents.shape
    if not -shape[dim] <= index < shape[dim]:
        raise IndexError(f"index {index} is out of range for a packed dimension of size {shape[dim]}")
    index %= shape[dim]
    parts = _narrow(weight, dim, index, index + 1) if len(shape) > 1 else None
    if parts is None:
        return NotImplemented
    if weight._contents.regular and dim == len(shape) - 3:
        parts = unstack(parts)
    return _like(weight, parts, _resized(shape, dim), cut=True, flip=weight.transposed and dim >= len(shape) - 2)


@operator(aten.unbind.int)
def unbind(weight: PackedTensor, dim: int = 0) -> Any:
    return _all_packed(select(weight, dim, index) for index in range(weight.shape[dim]))


@operator(aten.split_with_sizes.default)
def split_with_sizes(weight: PackedTensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != weight.shape[dim] or min(sizes) < 0:
        raise PackweightError(f"sizes {list(sizes)} do not split a packed dimension of size {weight.shape[dim]}")
    return _all_packed(slice_(weight, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes)))


@operator(aten.split.Tensor)
def split(weight: PackedTensor, size: int, dim: int = 0) -> Any:
    return _all_packed(slice_(weight, dim, start, start + size) for start in range(0, weight.shape[dim] or 1, size))


def _all_packed(results: Any) -> Any:
    pieces = list(results)
    return pieces if all(map(is_packed, pieces)) else NotImplemented


@operator(aten.index_select.default)
def index_select(weight: PackedTensor, dim: int, ids: Tensor) -> Any:
    dim, shape = _stored_dim(weight, dim), weight._contents.shape
    if ids.is_cpu and has_values(ids) and ((ids < 0) | (ids >= shape[dim])).any():
        raise IndexError(f"an index is out of range for a packed dimension of size {shape[dim]}")
    parts = _take(weight, dim, ids.flatten().to(weight.device, torch.int64))
    return NotImplemented if parts is None else _like(weight, parts, _resized(shape, dim, ids.numel()), cut=False)


@operator(aten.index.Tensor)
def index(weight: PackedTensor, indices: Sequence[Tensor | None]) -> Any:
    *skipped, ids = indices
    dim = len(skipped)
    if ids is None or any(other is not None for other in skipped):
        return NotImplemented
    if ids.dtype in (torch.bool, torch.uint8):
        if ids.shape != (weight.shape[dim],):
            return NotImplemented
        ids = ids.nonzero()[:, 0]
    result = index_select(weight, dim, torch.where(ids < 0, ids + weight.shape[dim], ids))
    if result is NotImplemented or ids.dim() == 1:
        return result
    return view(result, _resized(weight.shape, dim, *ids.shape))


@operator(aten.view.default, upstream.UNSAFE_VIEW)
def view(weight: PackedTensor, shape: Sequence[int]) -> Any:
    shape = torch.empty(weight.shape, device="meta").view(shape).shape
    if shape == weight.shape:
        return alias(weight)
    if weight.transposed and shape[-2:] != weight.shape[-2:]:
        return NotImplemented
    return _like(weight, weight.parts, swap_last(shape) if weight.transposed else shape, cut=True)


@operator(aten.unsqueeze.default)
def unsqueeze(weight: PackedTensor, dim: int) -> Any:
    return view(weight, torch.empty(weight.shape, device="meta").unsqueeze(dim).shape)


@operator(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(weight: PackedTensor, *dims: Any) -> Any:
    return view(weight, torch.empty(weight.shape, device="meta").squeeze(*dims).shape)


@operator(aten.expand.default)
def expand(weight: PackedTensor, shape: Sequence[int], implicit: bool = False) -> Any:
    expanded = torch.empty(weight.shape, device="meta").expand(shape)
    return view(weight, expanded.shape) if expanded.numel() == weight.numel() else NotImplemented


@operator(aten.permute.default)
def permute(weight: PackedTensor, dims: Sequence[int]) -> Any:
    held, count = weight._contents, weight.dim()
    shape = torch.empty(weight.shape, device="meta").permute(*dims).shape
    order = tuple(dim % count for dim in dims)
    if order == tuple(range(count)):
        return alias(weight)
    if order == swap_last(range(count)):
        return _like(weight, held.parts, held.shape, cut=True, flip=True)
    numbers = None if held.transposed or order[-1] != count - 1 else _row_numbers(weight, count - 2)
    if numbers is None:
        return NotImplemented
    return _like(weight, select_rows(join_rows(unstack(held.parts)), numbers.permute(order).flatten()), shape, cut=True)


@operator(aten.transpose.int)
def transpose(weight: PackedTensor, one: int, other: int) -> Any:
    order = list(range(weight.dim()))
    order[one], order[other] = order[other], order[one]
    return permute(weight, order)


@operator(aten.t.default)
def t(weight: PackedTensor) -> Any:
    return transpose(weight, 0, -1) if weight.dim() <= 2 else NotImplemented


@operator(aten.cat.default)
def cat(weights: Sequence[PackedTensor], dim: int = 0) -> Any:
    first = weights[0]
    if not all(map(is_packed, weights)):
        return NotImplemented
    dim, held = _stored_dim(first, dim), [weight._contents for weight in weights]
    kinds = [(each.transposed, _resized(each.shape, dim), each.parts[0].layout.columns) for each in held]
    if any(kind != kinds[0] for kind in kinds) or any(weight.device != first.device for weight in weights):
        return NotImplemented
    regular, count = all(each.regular for each in held), first.dim()
    parts: Parts | None = None
    if regular and dim == count - 2:
        parts = join_rows([part for each in held for part in each.parts])
    elif regular and dim == count - 3:
        parts = join_experts([each.parts for each in held])
    if parts is None and dim == 0 and all(math.prod(e.shape) == math.prod(joined_shape(e.parts)) for e in held[:-1]):
        parts = join_rows([part for each in held for part in unstack(each.parts)])
    if parts is None:
        return NotImplemented
    result = _like(first, parts, _resized(held[0].shape, dim, sum(each.shape[dim] for each in held)), cut=False)
    return result.with_parts(result.parts, functools.reduce(torch.promote_types, (weight.dtype for weight in weights)))


@operator(aten.stack.default)
def stack(weights: Sequence[PackedTensor], dim: int = 0) -> Any:
    if not all(map(is_packed, weights)):
        return NotImplemented
    return cat([unsqueeze(weight, dim) for weight in weights], dim)
