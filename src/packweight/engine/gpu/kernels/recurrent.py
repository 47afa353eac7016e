"""Mixers whose state has a fixed size: the causal convolution, and the scan of the gated delta net and Mamba 2."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.engine.decoder import Convolution, Mamba2, StateSpace
from packweight.engine.gpu.batch import Batch
from packweight.engine.gpu.kernels.activations import sigmoid
from packweight.engine.gpu.kernels.table import read_header, read_history, read_memory
from packweight.engine.gpu.kernels.values import load, store
from packweight.engine.state import STATE_COLUMNS
from packweight.formats.layout import ceil_div
from packweight.kernels.triton.launch import launch

_CHANNELS = constexpr(64)
_COLUMNS = constexpr(STATE_COLUMNS)


@triton.jit
def _inputs(
    x: tensor, x_stride: tensor, history: tensor, channels: tensor, token: tensor, present: tensor, TAPS: constexpr
) -> tensor:
    """Those of negative tokens come from the history."""
    earlier = load(history + (token + TAPS - 1) * channels, present & (token < 0))
    return earlier + load(x + token.to(tl.int64) * x_stride, present & (token >= 0))


@triton.jit(do_not_specialize=["state_at"])
def _convolve(
    out: tensor,
    x: tensor,
    x_stride: tensor,
    weight: tensor,
    bias: tensor,
    channels: tensor,
    segments: tensor,
    stride: tensor,
    state_at: tensor,
    TAPS: constexpr,
    SILU: constexpr,
    TOKENS: constexpr,
) -> None:
    segment = segments + tl.program_id(1) * stride
    header = read_header(segment)
    if header.tokens == 0:
        return
    channel = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    inside, history = channel < channels, read_history(segment + state_at) + channel
    inputs = x + header.row.to(tl.int64) * x_stride + channel
    for start in range(0, header.tokens, TOKENS):
        token = start + tl.arange(0, TOKENS)[:, None]
        present, total = inside & (token < header.tokens), tl.zeros((TOKENS, _CHANNELS), tl.float32)
        if bias is not None:
            total += load(bias + channel, inside)
        for tap in tl.static_range(TAPS):
            values = _inputs(inputs, x_stride, history, channels, token + tap + 1 - TAPS, present, TAPS)
            total += values * load(weight + channel * TAPS + tap, inside)
        if SILU:
            total *= sigmoid(total)
        store(out + (header.row + token).to(tl.int64) * channels + channel, total, present)
    age = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    kept = inside & (age < TAPS - 1)
    latest = _inputs(inputs, x_stride, history, channels, header.tokens + age + 1 - TAPS, kept, TAPS)
    tl.debug_barrier()  # other threads read the rows that this one writes
    tl.store(history + age * channels, latest, kept)


@triton.jit
def _softplus(x: tensor) -> tensor:
    """The series keeps small results, which 1 + e^x would round away."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _unit(x: tensor) -> tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit(do_not_specialize=["state_at"])
def _scan(
    out: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    x_stride: tensor,
    steps: tensor,
    rates: tensor,
    step_stride: tensor,
    log_decay: tensor,
    step_bias: tensor,
    skip: tensor,
    segments: tensor,
    stride: tensor,
    state_at: tensor,
    HEADS: constexpr,
    KEY_HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
) -> None:
    """A program keeps one block of a head's matrix in registers. With `rates`, it follows the delta rule."""
    block, head, segment = tl.program_id(0), tl.program_id(1), segments + tl.program_id(2) * stride
    header = read_header(segment)
    if header.tokens == 0:
        return
    line, within = tl.arange(0, triton.next_power_of_2(KEY)), tl.arange(0, _COLUMNS)
    key_at, value_at = head // (HEADS // KEY_HEADS) * KEY + line, head * VALUE + block * _COLUMNS + within
    in_key, in_value = line < KEY, block * _COLUMNS + within < VALUE
    memory = read_memory(segment + state_at) + (head * tl.num_programs(0) + block) * KEY * _COLUMNS
    memory += line[:, None] * _COLUMNS + within[None, :]
    state = load(memory, in_key[:, None])
    speed, offset = -tl.exp(tl.load(log_decay + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    for token in range(header.tokens):
        row = header.row.to(tl.int64) + token
        query, key = load(queries + row * x_stride + key_at, in_key), load(keys + row * x_stride + key_at, in_key)
        value = load(values + row * x_stride + value_at, in_value)
        step = _softplus(tl.load(steps + row * step_stride + head).to(tl.float32) + offset)
        state *= tl.exp(speed * step)
        if rates is None:
            change = value * step
        else:
            query, key = _unit(query) * KEY**-0.5, _unit(key)
            rate = sigmoid(tl.load(rates + row * step_stride + head).to(tl.float32))
            change = (value - tl.sum(state * key[:, None], 0)) * rate
        state += key[:, None] * change[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skip is not None:
            result += value * tl.load(skip + head).to(tl.float32)
        store(out + row * HEADS * VALUE + value_at, result, in_value)
    tl.store(memory, state, in_key[:, None])


def convolve(x: Tensor, convolution: Convolution, with_silu: bool, batch: Batch, layer: int) -> Tensor:
    """Returns float32, and moves the history on."""
    channels, extent = convolution.channels, batch.extent
    out = x.new_empty(len(x), channels, dtype=torch.float32)
    launch(
        _convolve,
        (ceil_div(channels, _CHANNELS.value), extent.segments, 1),
        *(out, x, x.stride(0), convolution.weight, convolution.bias, channels, *batch.state_of(layer)),
        *(convolution.taps, with_silu, 2 if extent.longest == 1 else 32),
    )
    return out


def scan(
    mixer: StateSpace,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    rates: Tensor | None,
    batch: Batch,
    layer: int,
) -> Tensor:
    """Returns float32. The queries, keys and values are columns of one tensor, and the steps and rates of another."""
    out = values.new_empty(values.shape, dtype=torch.float32)
    launch(
        _scan,
        (ceil_div(mixer.value_size, STATE_COLUMNS), mixer.heads, batch.extent.segments),
        *(out, queries, keys, values, values.stride(0), steps, rates, steps.stride(0)),
        *(mixer.log_decay, mixer.step_bias, mixer.skip if isinstance(mixer, Mamba2) else None),
        *(*batch.state_of(layer), mixer.heads, mixer.key_heads, mixer.key_size, mixer.value_size),
    )
    return out
