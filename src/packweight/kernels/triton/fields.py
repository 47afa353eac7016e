"""Reading the fields of packed rows, tiled or plain, and taking words apart."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.kernels.triton.instructions import look_up

EACH_BYTE = constexpr(0x01010101)


class Cursor(NamedTuple):
    """A place in some rows. The field of `width` bytes at `offset` is at `pointer + stride * offset + width * lane`."""

    pointer: tensor  # its element type is the widest that is sure to be aligned
    stride: tensor  # 16 in a tile, 1 in a plain row
    lane: tensor  # 0 in a plain row


class Tables(NamedTuple):
    """What a decoder may need besides its block."""

    shared: tensor  # the matrix's shared words, which start with its table, or the grid of an IQ type
    runs: tensor
    last_word: tensor  # of a row's codes
    levels: tl.tuple  # the table as tables.py rounds it, or nothing in the exact mode
    step: tensor


@triton.jit
def advance(at: Cursor, offset: tensor) -> Cursor:
    moved = at.pointer.to(tl.pointer_type(tl.uint8)) + at.stride * offset
    return Cursor(moved.to(at.pointer.dtype), at.stride, at.lane)


@triton.jit
def field(at: Cursor, offset: tensor, TYPE: constexpr) -> tensor:
    """A word, or a block's odd field, as uint32."""
    first = (at.pointer.to(tl.pointer_type(tl.uint8)) + at.stride * offset).to(tl.pointer_type(TYPE)) + at.lane
    ALIGNED: constexpr = at.pointer.dtype.element_ty.primitive_bitwidth
    if TYPE.primitive_bitwidth <= ALIGNED:
        value = tl.load(first).to(tl.uint32)
    else:
        value = tl.cast(0, tl.uint32)
        for i in tl.static_range(TYPE.primitive_bitwidth // ALIGNED):
            value |= tl.load(first.to(at.pointer.dtype) + i).to(tl.uint32) << ALIGNED * i
    return value


@triton.jit
def word(at: Cursor, offset: tensor) -> tensor:
    return field(at, offset, tl.uint32)


@triton.jit
def words(at: Cursor, offset: tensor, COUNT: constexpr) -> tl.tuple:
    start = advance(at, offset)
    result: tl.tuple = ()
    for i in tl.static_range(COUNT):
        result += (field(start, 4 * i, tl.uint32),)
    return result


@triton.jit
def element(at: Cursor, offset: tensor, index: tensor, BITS: constexpr) -> tensor:
    """Entry `index` of an array of BITS-bit entries. Its successors in the word remain in the higher bits."""
    return word(at, offset + (index * BITS >> 5 << 2)) >> (index * BITS & 31)


@triton.jit
def half(bits: tensor) -> tensor:
    """The float16 in the low 16 bits."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def odd_half(at: Cursor, offset: tensor) -> tensor:
    return half(field(at, offset, tl.uint16))


@triton.jit
def single(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def table_entry(table: tensor, index: tensor) -> tensor:
    return single(look_up(table, index, 1)[0])


@triton.jit
def plane(source: tl.tuple, shift: tensor, BITS: constexpr) -> tl.tuple:
    """The BITS bits at `shift` of every byte."""
    result: tl.tuple = ()
    for i in tl.static_range(len(source)):
        result += (source[i] >> shift & EACH_BYTE * (2**BITS - 1),)
    return result


@triton.jit
def planes(source: tl.tuple, BITS: constexpr) -> tl.tuple:
    """The lowest BITS bits of every byte, then the next BITS bits of every byte, and so on."""
    result: tl.tuple = ()
    for shift in tl.static_range(0, 8, BITS):
        result += plane(source, shift, BITS)
    return result


@triton.jit
def combine(low: tl.tuple, high: tl.tuple, shift: tensor) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(low)):
        result += (low[i] | high[i] << shift,)
    return result


@triton.jit
def bits_to_bytes(bits: tensor) -> tl.tuple:
    """Eight words, whose 32 bytes are the bits in order."""
    result: tl.tuple = ()
    for i in tl.static_range(8):
        result += ((bits >> 4 * i & 15) * 0x00204081 & EACH_BYTE,)  # the product has copies of the nibble 7 bits apart
    return result


@triton.jit
def joined(values: tl.tuple) -> tensor:
    """Tensors of one shape, side by side in a further dimension. Each thread joins its own values, so nothing moves."""
    SHAPE: constexpr = values[0].shape + (len(values),)  # noqa: RUF005 (Triton cannot unpack here)
    for _ in tl.static_range(constexpr(len(values).bit_length() - 1)):
        fewer: tl.tuple = ()
        for i in tl.static_range(len(values) // 2):
            fewer += (tl.join(values[i], values[i + len(values) // 2]),)
        values = fewer
    return values[0].reshape(SHAPE)


@triton.jit
def parted(whole: tensor, LEVELS: constexpr) -> tl.tuple:
    """The opposite of `joined`, from three dimensions to 2^LEVELS tensors of two."""
    values: tl.tuple = (whole,)
    for _ in tl.static_range(LEVELS):
        pairs = [each.reshape(whole.shape[0], whole.shape[1], each.shape[2] // 2, 2).split() for each in values]
        values = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return [each.reshape(whole.shape[0], whole.shape[1]) for each in values]
