"""The tables of a matrix. The fast mode rounds a table of values to bytes, as on the CPU, and keeps it on the chip."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.kernels.triton.fields import Tables, single
from packweight.kernels.triton.instructions import in_every_thread, permute_bytes
from packweight.kernels.triton.operands import WeightArguments

_SIZE = constexpr(0x7FFFFFFF)


@triton.jit
def _step(peak: tensor) -> tensor:
    return tl.maximum(peak, 2.0**-100, tl.PropagateNan.ALL) / 127


@triton.jit
def _two_levels(first: tensor, second: tensor, step: tensor) -> tensor:
    """`128 + value / step` in the two low bytes. Adding 2^23 rounds to a whole number."""
    low, high = [tl.fma(each, 1 / step, 2.0**23 + 128).to(tl.uint32, bitcast=True) for each in (first, second)]
    return permute_bytes(low, high, 0x40)


@triton.jit
def _single_levels(table: tensor, COUNT: constexpr) -> tl.tuple:
    """Words of four levels, which every thread holds."""
    values: tl.tuple = ()
    peak = tl.cast(0, tl.float32)
    for i in tl.static_range(COUNT):
        values += (single(tl.load(table + i)),)
        peak = tl.maximum(peak, tl.abs(values[i]), tl.PropagateNan.ALL)
    step = _step(peak)
    levels: tl.tuple = ()
    for i in tl.static_range(0, COUNT, 4):
        low, high = _two_levels(values[i], values[i + 1], step), _two_levels(values[i + 2], values[i + 3], step)
        levels += (in_every_thread(permute_bytes(low, high, 0x5410)),)
    return levels, step


@triton.jit
def _pair_levels(table: tensor, COUNT: constexpr) -> tl.tuple:
    """One tensor with two levels in each element."""
    place = table + 2 * tl.arange(0, COUNT // 2)
    first, second = tl.load(place), tl.load(place + 1)
    step = _step(single(tl.max(tl.maximum(first & _SIZE, second & _SIZE))))  # as integers, so that a NaN wins
    return (_two_levels(single(first), single(second), step).to(tl.uint16),), step


@triton.jit
def find_tables(weight: WeightArguments, expert: tensor, FORM: constexpr) -> Tables:
    shared = weight.shared.to(tl.pointer_type(tl.int32)) + tl.cast(expert, tl.int64) * weight.shared_words
    if FORM.levels > 16:
        levels, step = _pair_levels(shared, constexpr(FORM.levels))
    else:
        levels, step = _single_levels(shared, constexpr(FORM.levels))
    return Tables(shared, shared + weight.runs_at, (weight.row_bytes - weight.header_bytes) // 4 - 1, levels, step)
