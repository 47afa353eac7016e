"""Cutting a weight into equal packed shares, as tensor parallelism does, and padding a short one."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.columns import cut_obstacle
from packweight.formats.layout import Layout, ceil_div
from packweight.formats.matrix import PackedMatrix
from packweight.tensor import rows
from packweight.tensor.packed import PackedTensor
from packweight.tensor.parts import joined_shape
from packweight.tensor.table import function, operator


def share_edges(size: int, ranks: int) -> list[tuple[int, int]]:
    """Where each rank's share starts and stops. This is DTensor's rule: the last shares may be short, or empty."""
    step = ceil_div(size, ranks)
    return list(itertools.pairwise(min(rank * step, size) for rank in range(ranks + 1)))


def share_of(weight: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    """One rank's share of a packed or dense tensor. If any rank cannot have its own, all get the same error."""
    edges = share_edges(weight.shape[dim], ranks)
    start, stop = edges[rank]
    if obstacle := share_obstacle(weight, dim, edges):
        name = f"{weight.format} weight" if isinstance(weight, PackedTensor) else "tensor"
        raise PackweightError(
            f"a {name} of shape {list(weight.shape)} cannot be split among {ranks} ranks along dimension {dim}: "
            f"{obstacle}. Split it along another dimension, or among fewer ranks"
        )
    if isinstance(weight, PackedTensor):
        return _cut(weight, dim, start, stop)
    return weight.narrow(dim, start, stop - start)


def _cut(weight: PackedTensor, dim: int, start: int, stop: int) -> Tensor:
    if stop - start < weight.shape[dim] and rows.counts_columns(weight, dim):
        return rows.columns_of(weight, start, stop)
    return rows.slice_(weight, dim, start, stop)


def share_obstacle(weight: Tensor, dim: int, edges: list[tuple[int, int]]) -> str | None:
    if edges[-1][0] == edges[-1][1]:
        return "the last rank would get nothing"
    if not isinstance(weight, PackedTensor) or len(edges) == 1:
        return None
    if rows.counts_columns(weight, dim):
        return next(filter(None, (cut_obstacle(part, *edge) for part in weight.parts for edge in edges)), None)
    if not weight._contents.regular and any(rows.slice_(weight, dim, *edge) is NotImplemented for edge in edges):
        return "its blocks run on from one row to the next"
    return None


@function(torch.chunk, Tensor.chunk)
def chunk(input: PackedTensor, chunks: int, dim: int = 0) -> Any:
    """Packed pieces, or an error. DTensor shards with it, and dense pieces would be a dense copy that stays."""
    if chunks < 1 or input.dim() < 2 or not input.numel() or torch.compiler.is_compiling():
        return NotImplemented
    edges = [(start, stop) for start, stop in share_edges(input.size(dim), chunks) if start < stop]
    if obstacle := share_obstacle(input, dim, edges):
        raise PackweightError(
            f"a {input.format} weight of shape {list(input.shape)} cannot be cut into {chunks} packed chunks along "
            f"dimension {dim}: {obstacle}. Use another dimension or fewer chunks, or call `dequantize()` first"
        )
    return tuple(_cut(input, dim, start, stop) for start, stop in edges)


@operator(torch.ops.aten.constant_pad_nd.default)
def pad(weight: PackedTensor, widths: Sequence[int], value: float = 0) -> Any:
    """Zeros at the end of one dimension are one more part, or an error. DTensor evens out its shares so."""
    dim = weight.dim() - len(widths) // 2
    at_one_end = 0 <= dim < weight.dim() and widths[-1] > 0 and not any(widths[:-1])
    if value or not at_one_end or weight.dim() < 2 or not weight.numel():
        return NotImplemented
    first = NotImplemented if rows.counts_columns(weight, dim) else rows.slice_(weight, dim, 0, 1)
    padded = first if first is NotImplemented else rows.cat([weight, *[_zeros_like(first)] * widths[-1]], dim)
    if padded is NotImplemented:
        raise PackweightError(
            f"a {weight.format} weight cannot be padded along dimension {dim}; call `dequantize()` first. If DTensor "
            "is sharding it unevenly, load it on every rank and pass src_data_rank=None"
        )
    return padded


def _zeros_like(weight: PackedTensor) -> PackedTensor:
    """In float16, since zero bytes are not zeros in every format."""
    *leading, columns = joined_shape(weight.parts)
    layout = Layout("f16", "f16", columns)
    zeros = torch.zeros(*leading, layout.row_bytes, dtype=torch.uint8, device=weight.device)
    return weight.with_parts([PackedMatrix(layout, zeros)])
