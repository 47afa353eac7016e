"""A mixture of experts around its products: the choice, the sort of (token, expert) pairs, and the weighted sum."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.decoder import Router
from packweight.engine.gpu.kernels.activations import sigmoid
from packweight.engine.gpu.kernels.values import load, store
from packweight.formats.layout import ceil_div
from packweight.kernels.triton.launch import launch

_BLOCK = constexpr(512)
_LOWEST = constexpr(-1e30)
_TAKEN = constexpr(float("-inf"))


class Routes(NamedTuple):
    experts: Tensor  # [tokens, top_k]
    weights: Tensor


class Sorted(NamedTuple):
    rows: Tensor  # each pair's token, by expert
    m_sizes: Tensor
    places: Tensor  # of each pair among the rows, [tokens, top_k]


@triton.jit
def _first_largest(merits: tensor, index: tensor, AXIS: constexpr) -> tensor:
    """True for one element along the axis."""
    best = merits == tl.max(merits, AXIS, keep_dims=True)
    return index == tl.min(tl.where(best, index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _best_groups(merits: tensor, TOP_GROUPS: constexpr, GROUP_BEST: constexpr) -> tensor:
    """Which rows of [groups, experts] have the highest sums of their best few."""
    group, within = tl.arange(0, merits.shape[0])[:, None], tl.arange(0, merits.shape[1])[None, :]
    sums = tl.zeros((merits.shape[0], 1), tl.float32)
    for _ in tl.static_range(GROUP_BEST):
        sums += tl.max(merits, 1, keep_dims=True)
        merits = tl.where(_first_largest(merits, within, 1), _TAKEN, merits)
    kept = group < 0
    for _ in range(TOP_GROUPS):
        kept |= _first_largest(tl.where(kept, _TAKEN, sums), group, 0)
    return kept


@triton.jit
def _route(
    chosen: tensor,
    weights: tensor,
    logits: tensor,
    bias: tensor,
    expert_scales: tensor,
    scale: tensor,
    SIGMOID: constexpr,
    RENORMALISE: constexpr,
    TOP_K: constexpr,
    GROUPS: constexpr,
    SIZE: constexpr,
    TOP_GROUPS: constexpr,
    GROUP_BEST: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    ROWS: constexpr = triton.next_power_of_2(GROUPS)
    COLUMNS: constexpr = triton.next_power_of_2(SIZE)
    index = tl.arange(0, ROWS * COLUMNS)
    expert, present = index // COLUMNS * SIZE + index % COLUMNS, (index // COLUMNS < GROUPS) & (index % COLUMNS < SIZE)
    scores = tl.load(logits + token * GROUPS * SIZE + expert, present, other=_TAKEN)
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + load(bias + expert, present)
    # NaN still gives distinct experts that exist.
    merits = tl.where(present, tl.where(merits > _LOWEST, tl.minimum(merits, -_LOWEST), _LOWEST), _TAKEN)
    if TOP_GROUPS < GROUPS:
        table = merits.reshape(ROWS, COLUMNS)
        merits = tl.where(_best_groups(table, TOP_GROUPS, GROUP_BEST), table, _TAKEN).reshape(ROWS * COLUMNS)
    rank = tl.full(index.shape, -1, tl.int32)
    for turn in range(TOP_K):
        rank = tl.where(_first_largest(tl.where(rank < 0, merits, _TAKEN), index, 0), turn, rank)
    if RENORMALISE:
        scores /= tl.sum(tl.where(rank < 0, 0.0, scores)) + 1e-20
    if expert_scales is not None:
        scores *= load(expert_scales + expert, present)
    tl.store(chosen + token * TOP_K + rank, expert, rank >= 0)
    tl.store(weights + token * TOP_K + rank, scores * scale, rank >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _sort_pairs(
    out: tensor,
    m_sizes: tensor,
    places: tensor,
    x: tensor,
    chosen: tensor,
    tokens: tensor,
    experts: tensor,
    width: tensor,
    TOP_K: constexpr,
    SLOTS: constexpr,
) -> None:
    """A program counts the pairs that come before each of one token's. Those after the last token count experts."""
    program, slot, pairs = tl.program_id(0), tl.arange(0, SLOTS)[:, None], tokens * TOP_K
    pair, real, expert = program * TOP_K + slot, slot < TOP_K, (program - tokens) * SLOTS + slot
    # A pair's key is expert * pairs + pair.
    if program < tokens:
        low, high = tl.zeros_like(slot), tl.load(chosen + pair, real, other=0) * pairs + pair
    else:
        low, high = expert * pairs, (expert + 1) * pairs
    counts = tl.zeros((SLOTS, _BLOCK), tl.int32)
    for start in range(0, pairs, _BLOCK):
        other = start + tl.arange(0, _BLOCK)[None, :]
        key = tl.load(chosen + other, other < pairs, other=-1) * pairs + tl.minimum(other, pairs - 1)
        counts += ((low <= key) & (key < high)).to(tl.int32)
    count = tl.sum(counts, 1, keep_dims=True).to(tl.int64)
    if program < tokens:
        tl.store(places + pair, count, real)
        for start in range(0, width, _BLOCK):
            column = start + tl.arange(0, _BLOCK)[None, :]
            values = tl.load(x + program.to(tl.int64) * width + column, column < width)
            tl.store(out + count * width + column, tl.broadcast_to(values, SLOTS, _BLOCK), real & (column < width))
    else:
        tl.store(m_sizes + expert, count, expert < experts)


@triton.jit
def _combine(
    out: tensor,
    results: tensor,
    places: tensor,
    weights: tensor,
    shared: tensor,
    shared_logits: tensor,
    width: tensor,
    TOP_K: constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    present, total = column < width, tl.zeros((_BLOCK,), tl.float32)
    if shared is not None:
        total = load(shared + token * width + column, present)
    if shared_logits is not None:
        total *= sigmoid(tl.load(shared_logits + token))
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total = tl.fma(load(results + tl.load(places + pair) * width + column, present), tl.load(weights + pair), total)
    store(out + token * width + column, total, present)


def route(logits: Tensor, router: Router) -> Routes:
    """From contiguous float32 logits."""
    tokens, experts = logits.shape
    routes = Routes(*(logits.new_empty(tokens, router.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    launch(
        _route,
        (tokens, 1, 1),
        *(*routes, logits, router.bias, router.expert_scales, float(router.scale), router.sigmoid, router.renormalise),
        *(router.top_k, router.groups, experts // router.groups, router.top_groups, router.group_best),
        num_warps=1,
    )
    return routes


def sort_pairs(x: Tensor, routes: Routes, experts: int) -> Sorted:
    (tokens, width), top_k = x.shape, routes.experts.shape[1]
    slots = max(triton.next_power_of_2(top_k), 2)
    m_sizes, places = (x.new_empty(shape, dtype=torch.int64) for shape in (experts, (tokens, top_k)))
    result = Sorted(x.new_empty(tokens * top_k, width), m_sizes, places)
    grid = (tokens + ceil_div(experts, slots), 1, 1)
    launch(_sort_pairs, grid, *result, x, routes.experts, tokens, experts, width, top_k, slots)
    return result


def combine(
    results: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None, shared_logits: Tensor | None
) -> Tensor:
    """Each token's weighted sum of its pairs' results, plus the shared expert's, in float32. All are contiguous."""
    (tokens, top_k), width = places.shape, results.shape[1]
    out = results.new_empty(tokens, width, dtype=torch.float32)
    grid = (tokens, ceil_div(width, _BLOCK.value), 1)
    launch(_combine, grid, out, results, places, weights, shared, shared_logits, width, top_k)
    return out
