"""Reads the table of batch.py."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor


class Header(NamedTuple):
    row: tensor  # of the segment's first token in the pass
    tokens: tensor
    position: tensor  # of that token in its sequence
    length: tensor  # of the sequence before this step
    visible: tensor  # a byte for each of the first `masked` positions, which is 0 for padding
    masked: tensor


class Cache(NamedTuple):
    """See KeyValues."""

    key_rows: tensor
    value_rows: tensor
    scales: tensor
    capacity: tensor
    start: tensor
    reach: tensor  # how many positions before the step may be seen; negative for all


@triton.jit
def _number(place: tensor) -> tensor:
    return tl.load(place).to(tl.int32)


@triton.jit
def _pointer(place: tensor, TYPE: constexpr) -> tensor:
    """To the start of a tensor of its own. Without the hint, loads would take one value at a time."""
    return tl.multiple_of(tl.load(place).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def read_header(at: tensor) -> Header:
    visible = tl.load(at + 4).to(tl.pointer_type(tl.uint8))
    return Header(_number(at), _number(at + 1), _number(at + 2), _number(at + 3), visible, _number(at + 5))


@triton.jit
def read_cache(at: tensor) -> Cache:
    keys, values, scales = _pointer(at, tl.float16), _pointer(at + 1, tl.float16), _pointer(at + 2, tl.float32)
    return Cache(keys, values, scales, tl.load(at + 3), _number(at + 4), _number(at + 5))


@triton.jit
def read_history(at: tensor) -> tensor:
    return _pointer(at + 6, tl.float32)


@triton.jit
def read_memory(at: tensor) -> tensor:
    return _pointer(at + 7, tl.float32)
