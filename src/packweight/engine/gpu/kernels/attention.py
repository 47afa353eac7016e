"""Attention over the float16 cache, for prompts and for single tokens.

A program takes a tile of (token, head) pairs that read the same keys, and rescales its softmax as the peak rises. Where
tiles are too few to fill the device, the keys are split too, and a second kernel merges the parts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.decoder import Attention
from packweight.engine.gpu.batch import Batch
from packweight.engine.gpu.kernels.activations import sigmoid
from packweight.engine.gpu.kernels.heads import Queries
from packweight.engine.gpu.kernels.table import read_cache, read_header
from packweight.engine.gpu.kernels.values import load, load_column, store
from packweight.formats.layout import ceil_div
from packweight.kernels.triton.launch import capability, launch, processors

# A query that sees nothing, as padding does, gets zeros.
_LOWEST_PEAK, _LEAST = constexpr(-1e30), constexpr(2.0**-126)
_LOG2_E = constexpr(1.4426950408889634)
_MOST_SPLITS, _MERGED_COLUMNS = constexpr(64), constexpr(64)
_LEAST_KEYS = 64  # a shorter share is not worth merging


class Gates(NamedTuple):
    """The logits of the results' weights, among a projection's outputs."""

    outputs: Any
    stride: Any
    first: Any


@triton.jit
def _gated(values: tensor, gates: Gates, order: tensor, row: tensor, column: tensor, present: tensor) -> tensor:
    if gates is not None:
        values *= sigmoid(load_column(gates.outputs + row * gates.stride, order, gates.first + column, present))
    return values


@triton.jit
def _piece(rows: tensor, present: tensor, START: constexpr, WIDTH: constexpr, SIZE: constexpr) -> tensor:
    """WIDTH columns of the rows that start at these addresses."""
    column = START + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + column, present[:, None] & (column < SIZE), other=0.0)


@triton.jit(do_not_specialize=["state_at", "splits"])
def _attend(
    out: tensor,
    log_totals: tensor,
    queries: tensor,
    query_scales: tensor,
    gates: Gates,
    order: tensor,
    sinks: tensor,
    softcap: tensor,
    scale: tensor,
    window: tensor,
    segments: tensor,
    stride: tensor,
    state_at: tensor,
    splits: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    LATENT: constexpr,
    FRONT: constexpr,
    BACK: constexpr,
    WIDTH: constexpr,
    PAIRS: constexpr,
    KEYS: constexpr,
) -> None:
    GROUP: constexpr = HEADS // KV_HEADS
    segment = segments + tl.program_id(2) * stride
    header, cache = read_header(segment), read_cache(segment + state_at)
    first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) * PAIRS  # the tiles with most keys start first
    if first_pair >= header.tokens * GROUP:
        return
    kv_head, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    pair = first_pair + tl.arange(0, PAIRS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row, real = (header.row + token).to(tl.int64), token < header.tokens
    place = row * HEADS + head
    front = _piece(queries + place * KEY, real, 0, FRONT, KEY)
    if BACK > 0:
        back = _piece(queries + place * KEY, real, FRONT, BACK, KEY)
    # Logits are in units of ln 2, since the device's exponential is a power of two.
    query_scale = load(query_scales + place, real)[:, None] * (scale * _LOG2_E)

    # Keys are counted from the cache's first row.
    own = header.position - cache.start
    oldest = tl.where(cache.reach < 0, 0, tl.maximum(header.length - cache.reach - cache.start, 0))
    first = tl.maximum(oldest, own + first_pair // GROUP + 1 - window)
    stop = own + tl.minimum((first_pair + PAIRS - 1) // GROUP + 1, header.tokens)
    # Most blocks are seen whole by every query.
    plain_from, plain_to = tl.maximum(stop - window, header.masked - cache.start), own + first_pair // GROUP + 1
    share = tl.cdiv(tl.cdiv(stop - first, KEYS), splits) * KEYS
    first += split * share
    stop = tl.minimum(stop, first + share)
    keys, key_scales = cache.key_rows + kv_head * cache.capacity * KEY, cache.scales + kv_head * cache.capacity
    values, value_scales = cache.value_rows + kv_head * cache.capacity * VALUE, key_scales + KV_HEADS * cache.capacity

    peak, total = tl.full((PAIRS,), _LOWEST_PEAK, tl.float32), tl.full((PAIRS,), _LEAST, tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.maximum(load(sinks + head, real) * _LOG2_E, peak), peak)
        total = tl.where(split == 0, 1.0, total)
    # The sums are kept in units of the largest weight so far, which includes its value's scale. So weights fit float16.
    sums, unit = tl.zeros((PAIRS, WIDTH), tl.float32), tl.full((PAIRS,), _LEAST, tl.float32)
    for block in range(first, stop, KEYS):
        key = block + tl.arange(0, KEYS)
        present = key < stop
        rows = _piece(keys + key.to(tl.int64) * KEY, present, 0, FRONT, KEY)
        logits = tl.dot(front, rows.T)
        if BACK > 0:
            logits = tl.dot(back, _piece(keys + key.to(tl.int64) * KEY, present, FRONT, BACK, KEY).T, logits)
        scales = load(key_scales + key, present)[None, :]
        logits = logits * scales * query_scale
        if softcap is not None:
            cap = softcap * _LOG2_E
            logits = 2 * cap * sigmoid(logits * (2 / cap)) - cap
        if (block < plain_from) | (block + KEYS > plain_to):
            masked = present & (cache.start + key < header.masked)
            visible = present & (tl.load(header.visible + cache.start + key, masked, other=1) != 0)
            distance = (own + token)[:, None] - key[None, :]
            logits = tl.where(visible[None, :] & (distance >= 0) & (distance < window), logits, float("-inf"))

        top = tl.maximum(peak, tl.max(logits, 1))
        kept, weights = tl.exp2(peak - top), tl.exp2(logits - top[:, None])
        peak, total = top, tl.maximum(total * kept + tl.sum(weights, 1), _LEAST, tl.PropagateNan.ALL)
        if not LATENT:
            rows = _piece(values + key.to(tl.int64) * VALUE, present, 0, WIDTH, VALUE)
            scales = load(value_scales + key, present)[None, :]
        elif WIDTH != FRONT:
            rows = _piece(keys + key.to(tl.int64) * KEY, present, 0, WIDTH, VALUE)
        weights *= scales
        kept *= unit
        unit = tl.maximum(tl.maximum(kept, tl.max(weights, 1)), _LEAST)
        inverse = 1 / unit
        sums = tl.dot((weights * inverse[:, None]).to(tl.float16), rows, sums * (kept * inverse)[:, None])

    column = tl.arange(0, WIDTH)[None, :]
    results, present = sums * (unit / total)[:, None], real[:, None] & (column < VALUE)
    if log_totals is None:
        results = _gated(results, gates, order, row[:, None], head[:, None] * VALUE + column, present)
    else:
        place = place * splits + split
        tl.store(log_totals + place, peak + tl.log2(total), real)
    store(out + place[:, None] * VALUE + column, results, present)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tensor,
    parts: tensor,
    log_totals: tensor,
    gates: Gates,
    order: tensor,
    splits: tensor,
    HEADS: constexpr,
    VALUE: constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.program_id(2) * _MERGED_COLUMNS + tl.arange(0, _MERGED_COLUMNS)
    split = tl.arange(0, _MOST_SPLITS)
    place, present = (row * HEADS + head) * splits + split, column < VALUE
    logs = tl.load(log_totals + place, split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    values = load(parts + place[:, None] * VALUE + column[None, :], (split < splits)[:, None] & present[None, :])
    results = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    results = _gated(results, gates, order, row, head * VALUE + column, present)
    store(out + (row * HEADS + head) * VALUE + column, results, present)


class _Tile(NamedTuple):
    pairs: int
    keys: int
    warps: int
    stages: int


def _tile(width: int, pairs: int, is_hopper: bool) -> _Tile:
    """Each fits the 99 KiB of shared memory that consumer GPUs have."""
    if width > 256:
        return _Tile(16, 32, 8, 1)
    if pairs <= 16:
        return _Tile(16, 64 if width <= 128 else 32, 4, 2)
    return _Tile(64, 64 if is_hopper else 32, 4, 2) if width <= 128 else _Tile(32, 32, 8, 2)


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


def attend(
    out: Tensor,
    queries: Queries,
    gates: Gates | None,
    order: Tensor | None,
    a: Attention,
    batch: Batch,
    layer: int,
    latent: bool = False,
) -> Tensor:
    """Returns `out`, which is contiguous. With `latent`, the values are the start of the keys."""
    extent, width = batch.extent, _padded(a.value_size)
    # Tensor cores take sizes that are powers of two, so a key of 576 values is read as 512 and 64.
    front = max(1 << a.key_size.bit_length() - 1, 16)
    back = _padded(a.key_size - front) if a.key_size > front else 0
    pairs = extent.longest * a.heads // a.kv_heads
    tile = _tile(max(width, front + back), pairs, capability(out.device) == 90)
    tiles, window = ceil_div(pairs, tile.pairs), min(a.window or 1 << 30, 1 << 30)
    room = 2 * processors(out.device) // (tiles * a.kv_heads * extent.segments)
    splits = max(min(room, min(extent.keys, window) // _LEAST_KEYS, _MOST_SPLITS.value), 1)
    target, log_totals = out, None
    if splits > 1:
        target = out.new_empty(len(out), a.heads, splits, a.value_size, dtype=torch.float32)
        log_totals = target.new_empty(len(out), a.heads, splits)
    launch(
        _attend,
        (tiles, a.kv_heads * splits, extent.segments),
        *(target, log_totals, *queries, *((gates, order) if splits == 1 else (None, None))),
        *(a.sinks, float(a.softcap) or None, float(a.scale), window),
        *batch.state_of(layer if a.source < 0 else a.source),
        *(splits, a.heads, a.kv_heads, a.key_size, a.value_size, latent, front, back, width, tile.pairs, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,  # or the assembler may spill a few to stay at 128
    )
    if splits > 1:
        grid = (len(out), a.heads, ceil_div(a.value_size, _MERGED_COLUMNS.value))
        launch(_merge, grid, out, target, log_totals, gates, order, splits, a.heads, a.value_size)
    return out
