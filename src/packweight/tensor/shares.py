"""The part of a weight that one rank holds under tensor parallelism, and how torch.distributed comes by it."""

import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.columns import cut_obstacle
from packweight.formats.layout import ceil_div
from packweight.tensor import rows
from packweight.tensor.byte_share import blank_share, split_bytes
from packweight.tensor.packed import PackedTensor
from packweight.tensor.table import function

_DTENSOR, _FSDP = "torch.distributed.tensor.", "torch.distributed.fsdp._fully_shard._fsdp_param"
# More than lie between torch's call of a function and the handler here.
_NEAR_FRAMES = 10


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
    if not isinstance(weight, PackedTensor):
        return weight.narrow(dim, start, stop - start)
    if ranks > 1 and rows.counts_columns(weight, dim):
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


def _is_called_by(module: str) -> bool:
    """DTensor and FSDP2 cut parameters with ordinary functions, which for other callers may give dense tensors."""
    if torch.compiler.is_compiling():
        return False
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), _NEAR_FRAMES)
    return any(frame.f_globals.get("__name__", "").startswith(module) for frame, _ in frames)


@function(torch.chunk)
def chunk(input: PackedTensor, chunks: int, dim: int = 0) -> Any:
    if _is_called_by(_FSDP):
        if dim != 0:
            raise PackweightError(f"FSDP2 shards a packed weight as Shard(0), not Shard({dim}); leave it to do so")
        return split_bytes(input, ceil_div(len(input), chunks))
    if _is_called_by(_DTENSOR):
        return tuple(share_of(input, dim, rank, chunks) for rank in range(chunks))
    return NotImplemented


@function(Tensor.new_zeros)
def new_zeros(weight: PackedTensor, *args: Any, **options: Any) -> Tensor:
    if _is_called_by(_FSDP):  # for the memory of its shard
        return blank_share(weight, args[0][0])
    return torch.empty((), dtype=weight.dtype, device=weight.device).new_zeros(*args, **options)


@function(F.pad)
def pad(input: PackedTensor, pad: Sequence[int], *args: Any, **options: Any) -> Any:
    """DTensor sends shares of one size, and then drops the padding. So the last row serves as well as zeros."""
    if not _is_called_by(_DTENSOR):
        return NotImplemented
    dim = input.dim() - len(pad) // 2
    size = input.shape[dim]
    padded = rows.index_select(input, dim, torch.arange(size + pad[-1], device="cpu").clamp_(max=size - 1))
    if padded is NotImplemented:
        raise PackweightError(
            f"DTensor cannot send a {input.format} weight whose dimension {dim} does not divide evenly among the "
            "ranks; load it on every rank and pass src_data_rank=None"
        )
    return padded
