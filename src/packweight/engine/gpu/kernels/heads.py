"""From a projection's outputs to what attention reads: each head's norm and RoPE, and the write to the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.decoder import Attention
from packweight.engine.gpu.batch import Batch
from packweight.engine.gpu.kernels.activations import clamped
from packweight.engine.gpu.kernels.norms import Gain, gain_of, inverse_rms, weighted
from packweight.engine.gpu.kernels.table import read_cache, read_header
from packweight.engine.gpu.kernels.values import load, load_column
from packweight.formats.layout import ceil_div
from packweight.kernels.triton.launch import launch

_PROGRAM_VALUES = 1024


class Queries(NamedTuple):
    """In float16 with a scale for each head, as the cache has its rows."""

    values: Tensor  # [tokens, heads, key_size]
    scales: Tensor


@triton.jit
def _plain(
    row: tensor,
    order: tensor,
    start: tensor,
    column: tensor,
    present: tensor,
    gain: Gain,
    inverse: tensor,
    clip: tensor,
    NORMED: constexpr,
) -> tensor:
    """These columns of some heads, before RoPE. The norm covers a head's first NORMED values."""
    values = load_column(row, order, start + column, present)
    if gain is not None:
        values = tl.where(column < NORMED, weighted(values * inverse, gain, column), values)
    if clip is not None:
        values = clamped(values, clip)
    return values


@triton.jit
def _finish(
    target: tensor,
    scales: tensor,
    place: tensor,
    row: tensor,
    order: tensor,
    head: tensor,
    gain: Gain,
    clip: tensor,
    angles: tensor,
    FIRST: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    LATENT: constexpr,
    PAIRS: constexpr,
    PAIRING: constexpr,
) -> None:
    """Writes some [n, 1] of the HEADS heads from column FIRST on to these places of `target` and `scales`."""
    NORMED: constexpr = LATENT if LATENT > 0 else SIZE
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    start, present = FIRST + head * SIZE, (head < HEADS) & (column < SIZE)
    inverse = 1.0
    if gain is not None:
        inverse = inverse_rms(load_column(row, order, start + column, present & (column < NORMED)), gain, NORMED)
    if PAIRS == 0:
        values = _plain(row, order, start, column, present, gain, inverse, clip, NORMED)
    else:
        at = column - LATENT
        turns = (at >= 0) & (at < 2 * PAIRS)
        if PAIRING == "adjacent":
            pair, second = at // 2, at % 2
        else:
            pair, second = at % PAIRS, at // PAIRS
        if PAIRING == "halves":
            own, other = column, LATENT + pair + (1 - second) * PAIRS
        else:
            own, other = tl.where(turns, LATENT + 2 * pair + second, column), LATENT + 2 * pair + 1 - second
        values = _plain(row, order, start, own, present, gain, inverse, clip, NORMED)
        partners = _plain(row, order, start, other, present & turns, gain, inverse, clip, NORMED)
        cos, sin = load(angles + pair, turns), load(angles + PAIRS + pair, turns)
        values = tl.where(turns, values * cos + tl.where(second == 1, partners, -partners) * sin, values)
    # The scale is the power of two that brings the head's peak just below 2^15.
    peak = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    exponent = tl.minimum(tl.maximum(peak >> 23, 15), 254) - 14
    values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(target + place * SIZE + column, values.to(tl.float16), present)
    tl.store(scales + place, (exponent << 23).to(tl.float32, bitcast=True), head < HEADS)


@triton.jit(do_not_specialize=["state_at"])
def _prepare_heads(
    out: tensor,
    out_scales: tensor,
    x: tensor,
    x_stride: tensor,
    order: tensor,
    query_gain: Gain,
    key_gain: Gain,
    value_gain: Gain,
    clip: tensor,
    angles: tensor,
    owners: tensor,
    segments: tensor,
    stride: tensor,
    state_at: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    VALUES_AT: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    LATENT: constexpr,
    PAIRS: constexpr,
    PAIRING: constexpr,
    TILE: constexpr,
) -> None:
    """The grid's last axis is for the queries, the keys and the values."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(2)
    row, head = x + token * x_stride, tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    if angles is not None:
        angles += token * 2 * PAIRS
    if part == 0:
        place = token * HEADS + head
        _finish(
            out, out_scales, place, row, order, head, query_gain, clip, angles, 0, HEADS, KEY, LATENT, PAIRS, PAIRING
        )
        return
    segment = segments + tl.load(owners + token) * stride
    header, cache = read_header(segment), read_cache(segment + state_at)
    if (header.tokens == 0) | (tl.program_id(1) * TILE >= KV_HEADS):
        return
    place = head * cache.capacity + (header.position - cache.start + token - header.row)
    if part == 1:
        _finish(
            cache.key_rows, cache.scales, place, row, order, head, key_gain, clip, angles,
            HEADS * KEY, KV_HEADS, KEY, LATENT, PAIRS, PAIRING,
        )  # fmt: skip
    elif LATENT == 0:
        _finish(
            cache.value_rows, cache.scales + KV_HEADS * cache.capacity, place, row, order, head, value_gain, clip, None,
            VALUES_AT, KV_HEADS, VALUE, 0, 0, PAIRING,
        )  # fmt: skip


def prepare_heads(
    x: Tensor, order: Tensor | None, a: Attention, angles: Tensor | None, batch: Batch, layer: int, latent: int = 0
) -> Queries:
    """Stores the keys and values in the cache. With `latent`, RoPE starts after that many values of a key, which are
    the value too, and the only ones that its norm covers."""
    result = x.new_empty(len(x), a.heads, a.key_size, dtype=torch.float16)
    scales = x.new_empty(len(x), a.heads, dtype=torch.float32)
    tile = max(_PROGRAM_VALUES // triton.next_power_of_2(max(a.key_size, a.value_size)), 1)
    tile = min(tile, triton.next_power_of_2(a.heads))
    values_at = (a.heads + (0 if a.values_are_keys else a.kv_heads)) * a.key_size
    launch(
        _prepare_heads,
        (len(x), ceil_div(a.heads, tile), 1 if a.source >= 0 else 2 if latent else 3),
        *(result, scales, x, x.stride(0), order),
        *(gain_of(norm, x) for norm in (a.q_norm, a.k_norm, a.v_norm)),
        *(float(a.clip) or None, angles, batch.owners, *batch.state_of(layer)),
        *(a.heads, a.kv_heads, values_at, a.key_size, a.value_size, latent),
        *(0 if angles is None else angles.shape[1] // 2, a.rotation.pairs, tile),
    )
    return Queries(result, scales)
