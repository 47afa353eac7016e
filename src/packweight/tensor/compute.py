"""The kernels, extended to weights of several parts and to weights whose rows are not their parts' rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from packweight import kernels
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.tensor.parts import Parts, joined_shape, slice_rows, spans, unstack

CHUNK_VALUES = 1 << 22


def _join(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def dequantize(parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    decoded_as = torch.float32 if dtype == torch.float64 else dtype
    dense = _join([kernels.dequantize(part, decoded_as) for part in parts], -2)
    return dense.flatten()[: math.prod(shape)].view(tuple(shape)).to(dtype)


def product(
    x: Tensor, parts: Parts, shape: Sequence[int], bias: Tensor | None, m_sizes: Tensor | None, transposed: bool
) -> Tensor:
    """`x @ W.T + bias`, or `x @ W + bias` when transposed. With `m_sizes`, W is a stack of experts."""
    regular = tuple(shape) == joined_shape(parts)
    if regular and len(parts) == 1 and m_sizes is None:
        return kernels.linear(x, parts[0], bias, transposed)
    _check_operands(x, shape, m_sizes, transposed)
    if regular:
        y = _fused_product(x, parts, m_sizes, transposed)
    else:
        y = _decoding_product(x, unstack(parts), shape, m_sizes, transposed)
    return y if bias is None else y.add_(bias)


def _check_operands(x: Tensor, shape: Sequence[int], m_sizes: Tensor | None, transposed: bool) -> None:
    if len(shape) != (2 if m_sizes is None else 3) or x.shape[-1:] != (shape[-2 if transposed else -1],):
        raise PackweightError(f"an input of shape {list(x.shape)} does not fit a packed weight of shape {list(shape)}")
    if m_sizes is not None and m_sizes.shape != (shape[0],):
        raise PackweightError(f"{shape[0]} experts take one count each, not m_sizes of shape {list(m_sizes.shape)}")


def _fused_product(x: Tensor, parts: Parts, m_sizes: Tensor | None, transposed: bool) -> Tensor:
    pieces = []
    for part, start, stop in spans(parts):
        inputs = x[..., start:stop] if transposed else x
        if m_sizes is None:
            pieces.append(kernels.linear(inputs, part, None, transposed))
        else:
            pieces.append(kernels.grouped_linear(inputs, part, m_sizes, transposed))
    return torch.stack(pieces).sum(0) if transposed and len(pieces) > 1 else _join(pieces, -1)


def _decoding_product(
    x: Tensor, parts: Parts, shape: Sequence[int], m_sizes: Tensor | None, transposed: bool
) -> Tensor:
    rows, columns = shape[-2:]
    inputs = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).float()
    counts = [len(inputs)] if m_sizes is None else m_sizes.tolist()
    kernels.check_counts(counts, len(inputs))
    result = inputs.new_zeros(len(inputs), columns if transposed else rows)
    step = max(1, CHUNK_VALUES // max(columns, 1))
    with torch.autocast(x.device.type, enabled=False):
        for expert, (group, y) in enumerate(zip(inputs.split(counts), result.split(counts), strict=True)):
            for start in range(0, rows if group.numel() and columns else 0, step):
                stop = min(start + step, rows)
                weight = _values(parts, (expert * rows + start) * columns, (stop - start) * columns).view(-1, columns)
                if transposed:
                    y.addmm_(group[:, start:stop], weight)
                else:
                    y[:, start:stop] = group @ weight.T
    return result.to(x.dtype).view(*x.shape[:-1], result.shape[-1])


def _values(parts: Parts, start: int, count: int) -> Tensor:
    """`count` consecutive values of 2-D parts."""
    columns = parts[0].layout.columns
    covering = slice_rows(parts, start // columns, ceil_div(start + count, columns))
    return dequantize(covering, (start % columns + count,), torch.float32)[start % columns :]


def gather(ids: Tensor, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The decoded rows `ids` of a 2-D weight."""
    regular = tuple(shape) == joined_shape(parts)
    if regular and len(parts) == 1:
        return kernels.gather(parts[0], ids, dtype)
    rows, width = shape
    outside = ids[(ids < 0) | (ids >= rows)]
    if len(outside):
        raise PackweightError(f"index {int(outside[0])} is outside a packed table of {rows} rows")
    if regular:
        return _gather_rows(ids, parts, dtype)
    parts = unstack(parts)
    stored_rows, columns = joined_shape(parts)
    reach = torch.arange(ceil_div(width, columns) + 1, device=ids.device)
    pieces = []
    for chunk in ids.flatten().long().split(max(1, CHUNK_VALUES // (len(reach) * columns))):
        starts = chunk[:, None] * width
        covering = _gather_rows((starts // columns + reach).clamp_(max=stored_rows - 1), parts, dtype).flatten(1)
        pieces.append(covering.gather(1, starts % columns + torch.arange(width, device=ids.device)))
    return _join(pieces, 0).view(*ids.shape, width)


def _gather_rows(ids: Tensor, parts: Parts, dtype: torch.dtype) -> Tensor:
    result = ids.new_empty((*ids.shape, parts[0].layout.columns), dtype=dtype)
    for part, start, stop in spans(parts):
        inside = (ids >= start) & (ids < stop)
        result[inside] = kernels.gather(part, ids[inside] - start, dtype)
    return result
