"""Floats, whose values are their own codes."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.kernels.triton.fields import Cursor, Tables, single, words
from packweight.kernels.triton.pairs import unpack_pair


@triton.jit
def unpack_floats(source: tl.tuple, TYPE: constexpr) -> tl.tuple:
    """The floats in these words, as float32."""
    values: tl.tuple = ()
    for i in tl.static_range(len(source)):
        if TYPE.is_fp32():
            values += (single(source[i]),)
        else:
            values += unpack_pair(source[i], TYPE)
    return values


@triton.jit
def f32(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return unpack_floats(words(block, 0, 32), tl.float32), 0.0, (), ()


@triton.jit
def f16(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return unpack_floats(words(block, 0, 16), tl.float16), 0.0, (), ()


@triton.jit
def bf16(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    return unpack_floats(words(block, 0, 16), tl.bfloat16), 0.0, (), ()


@triton.jit
def f8_e4m3(block: Cursor, part: tensor, tables: Tables) -> tl.tuple:
    """Moves the bits to their places in a float32 and corrects the bias; GPUs before Ada cannot convert this type."""
    source = words(block, 0, 8)
    values: tl.tuple = ()
    for i in tl.static_range(32):
        top = (source[i // 4] << 24 - 8 * (i % 4)).to(tl.int32, bitcast=True)
        value = single((top >> 4).to(tl.uint32, bitcast=True) & 0x87F00000) * 2.0**120
        values += (tl.where(tl.abs(value) == 480.0, float("nan"), value),)
    return values, 0.0, (), ()
