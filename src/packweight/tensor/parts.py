"""Cutting and joining packed matrices by rows and by experts, without decoding. Results keep their source's tiling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from packweight import kernels
from packweight.formats import tiling
from packweight.formats.layout import ceil_div, parse_layout
from packweight.formats.matrix import PackedMatrix, map_bytes
from packweight.formats.registry import FORMATS
from packweight.formats.tiling import TILE_ROWS

Parts = Sequence[PackedMatrix]


def joined_shape(parts: Parts) -> tuple[int, ...]:
    first = parts[0].shape
    return (*first[:-2], sum(part.rows.shape[-2] for part in parts), first[-1])


def spans(parts: Parts) -> Iterator[tuple[PackedMatrix, int, int]]:
    """Each part with its first row and the row after its last."""
    stop = 0
    for part in parts:
        start, stop = stop, stop + part.rows.shape[-2]
        yield part, start, stop


def flatten(parts: Parts) -> tuple[list[Tensor], str]:
    """The plain tensors and the text, one layout to a line, that operators and pickles carry."""
    data = [tensor for part in parts for tensor in (part.rows, part.shared) if tensor is not None]
    return data, "\n".join(part.layout.text for part in parts)


def unflatten(data: Sequence[Tensor], layouts: str) -> list[PackedMatrix]:
    tensors = iter(data)
    return [
        PackedMatrix(layout, next(tensors), next(tensors) if layout.shared_words else None)
        for layout in map(parse_layout, layouts.split("\n"))
    ]


def has_values(tensor: Tensor) -> bool:
    """False on the meta device and while tracing."""
    return type(tensor) is Tensor and not tensor.is_meta


def arrange(part: PackedMatrix, tiled: bool) -> PackedMatrix:
    """The fake tensors of a trace have no addresses to give a kernel, so torch's operations rearrange them."""
    return kernels.arrange(part, tiled) if type(part.rows) is Tensor else tiling.arrange(part, tiled)


def slice_rows(parts: Parts, start: int, stop: int) -> list[PackedMatrix]:
    pieces = [
        _slice_part(part, max(start, first) - first, min(stop, last) - first)
        for part, first, last in spans(parts)
        if max(start, first) < min(stop, last)
    ]
    return pieces or [_slice_part(parts[0], 0, 0)]


def _slice_part(part: PackedMatrix, start: int, stop: int) -> PackedMatrix:
    def cut(matrix: PackedMatrix, first: int, last: int) -> PackedMatrix:
        return replace(matrix, rows=matrix.rows[..., first:last, :].contiguous())

    first = start // TILE_ROWS * TILE_ROWS
    last = min(ceil_div(stop, TILE_ROWS) * TILE_ROWS, part.rows.shape[-2])
    if not part.layout.tiled or (first, last) == (start, stop):
        return cut(part, start, stop)
    return arrange(cut(arrange(cut(part, first, last), False), start - first, stop - first), True)


def select_rows(parts: Parts, ids: Tensor) -> list[PackedMatrix]:
    """The rows `ids`. Each run of rows that come from one part becomes a part."""
    plain = [arrange(part, False) for part in parts]
    starts = [start for _, start, _ in spans(parts)]
    runs = [(0, ids)]
    if len(parts) > 1 and len(ids):
        owners, counts = torch.bucketize(ids, ids.new_tensor(starts[1:]), right=True).unique_consecutive(False, True)
        runs = list(zip(owners.tolist(), ids.split(counts.tolist()), strict=True))
    return [
        arrange(replace(plain[at], rows=plain[at].rows.index_select(-2, run - starts[at])), parts[at].layout.tiled)
        for at, run in runs
    ]


def join_rows(parts: Parts) -> list[PackedMatrix]:
    """The same rows in as few parts as their layouts and tables allow."""
    groups: list[list[PackedMatrix]] = []
    for part in [part for part in parts if part.rows.shape[-2]] or parts[:1]:
        if groups and _same_layout(groups[-1][0], part) and _same_tables(groups[-1][0].shared, part.shared):
            groups[-1].append(part)
        else:
            groups.append([part])
    return [_concatenate(group) if len(group) > 1 else group[0] for group in groups]


def _same_layout(one: PackedMatrix, other: PackedMatrix) -> bool:
    return replace(one.layout, tiled=other.layout.tiled) == other.layout


def _same_tables(one: Tensor | None, other: Tensor | None) -> bool:
    return one is None or other is None or one is other or (has_values(one) and torch.equal(one, other))


def _concatenate(group: Parts) -> PackedMatrix:
    tiled = any(part.layout.tiled for part in group)
    in_tiles = tiled and not any(part.rows.shape[-2] % TILE_ROWS for part in group[:-1])
    group = [arrange(part, in_tiles) for part in group]
    return arrange(replace(group[0], rows=torch.cat([part.rows for part in group], dim=-2)), tiled)


def join_experts(stacks: Sequence[Parts]) -> list[PackedMatrix] | None:
    """One stack from several, or None if their formats differ. All are cut wherever one of them has a seam."""
    seams = sorted({0, *(stop for parts in stacks for _, _, stop in spans(parts))})
    joined = []
    for start, stop in itertools.pairwise(seams):
        pieces = [slice_rows(parts, start, stop)[0] for parts in stacks]
        tiled = any(piece.layout.tiled for piece in pieces)
        if not all(_same_layout(pieces[0], piece) for piece in pieces):
            if len({piece.layout.format for piece in pieces}) > 1:
                return None
            experts = [arrange(piece.expert(index), False) for piece in pieces for index in range(len(piece.rows))]
            unified = FORMATS[pieces[0].layout.format].unify(experts)
            if unified is None:
                return None
            pieces = [map_bytes(matrix, lambda data: data[None]) for matrix in unified]
        pieces = [arrange(piece, tiled) for piece in pieces]
        tables = [piece.shared for piece in pieces if piece.shared is not None]
        rows = torch.cat([piece.rows for piece in pieces])
        joined.append(PackedMatrix(pieces[0].layout, rows, torch.cat(tables) if tables else None))
    return joined or None


def unstack(parts: Parts) -> list[PackedMatrix]:
    """Views of the same rows, in order, as 2-D parts."""
    if parts[0].rows.dim() == 2:
        return list(parts)
    return [part.expert(index) for index in range(len(parts[0].rows)) for part in parts]


def regroup(parts: Parts, shape: Sequence[int]) -> Parts:
    """Parts whose joined shape is `shape` where only the grouping of rows differs; otherwise `parts` as they are."""
    current = joined_shape(parts)
    same_rows = len(shape) in (2, 3) and shape[-1] == current[-1] and math.prod(shape) == math.prod(current) > 0
    if not same_rows or tuple(shape) == current:
        return parts
    if len(shape) == 3 and shape[0] == 1 and len(current) == 2:
        return [map_bytes(part, lambda data: data[None]) for part in parts]
    part = parts[0]
    if len(parts) == 1 and (part.shared is None or len(current) == 2):
        in_tiles = part.layout.tiled and not current[-2] % TILE_ROWS and not shape[-2] % TILE_ROWS
        source = arrange(part, in_tiles)
        shared = None if part.shared is None else part.shared.expand(*shape[:-2], -1).contiguous()
        return [arrange(PackedMatrix(source.layout, source.rows.view(*shape[:-1], -1), shared), part.layout.tiled)]
    flat = unstack(parts)
    if len(shape) == 2:
        return join_rows(flat)
    experts = [slice_rows(flat, start, start + shape[1]) for start in range(0, shape[0] * shape[1], shape[1])]
    return join_experts([regroup(expert, (1, *shape[1:])) for expert in experts]) or parts
