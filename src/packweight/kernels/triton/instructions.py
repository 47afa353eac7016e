"""The few instructions that Triton has no name for, each beside a portable form for the interpreter and for AMD."""

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.language import constexpr, tensor

_INTERPRETED = constexpr(knobs.runtime.interpret)
PTX = constexpr(not knobs.runtime.interpret and torch.version.hip is None)
# Three bfloat16 hold all 24 bits of a float32, and six of their nine products give all of the result's.
FULL_PRECISION = "ieee" if knobs.runtime.interpret else "bf16x6"
_BIAS = constexpr(32768.0)


@triton.jit
def permute_bytes(low: tensor, high: tensor, selectors: tensor) -> tensor:
    """Byte i of the result is byte `nibble i of selectors` (0 to 7) of the two words. Any of them may be a constant."""
    low, high, selectors = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32), tl.cast(selectors, tl.uint32)
    if PTX:
        operands = [low, high, selectors]
        result = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        source = high.to(tl.uint64) << 32 | low
        result = tl.cast(0, tl.uint32)
        for i in tl.static_range(4):
            result |= ((source >> ((selectors >> 4 * i & 7) << 3)).to(tl.uint32) & 255) << 8 * i
    return result


@triton.jit
def byte_of(word: tensor, BYTE: constexpr) -> tensor:
    """One instruction, where a shift and a mask are two."""
    return permute_bytes(word, 0, 0x4440 + BYTE) if PTX else word >> 8 * BYTE & 255


@triton.jit
def _biased_byte(word: tensor, BYTE: constexpr) -> tensor:
    """The float `_BIAS + byte`. The byte is placed in the mantissa, because converting integers is slow."""
    # With the operands the other way round, the assembler reloads the selector before most uses.
    bits = permute_bytes(0x47000000, word, 0x3040 + 16 * BYTE) if PTX else (word >> 8 * BYTE & 255) << 8 | 0x47000000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def byte_as_float(word: tensor, BYTE: constexpr, zero: tensor) -> tensor:
    return _biased_byte(word, BYTE) - (_BIAS + zero)


@triton.jit
def opaque(values: tensor) -> tensor:
    """The same floats, whose origin the compiler cannot see. It costs no instruction."""
    if PTX:
        if values.dtype.is_fp32():
            values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], tl.float32, False, 1)
        else:
            bits = values.to(tl.int16, bitcast=True)
            bits = tl.inline_asm_elementwise("mov.b16 $0, $1;", "=h,h", [bits], tl.int16, False, 1)
            values = bits.to(values.dtype, bitcast=True)
    return values


@triton.jit
def in_every_thread(word: tensor) -> tensor:
    """The same word. The assembler would keep one for the warp, and copy it to the threads before each use."""
    if PTX:
        COPY: constexpr = "{ .reg .u32 one; mov.u32 one, %lanemask_eq; min.u32 one, one, 1; mul.lo.u32 $0, $1, one; }"
        word = tl.inline_asm_elementwise(COPY, "=r,r", [word], tl.uint32, True, 1)
    return word


@triton.jit
def keep_loads_in_order() -> None:
    """The assembler moves no load across this. Short of registers, it would put off some until others have arrived."""
    if PTX:
        tl.inline_asm_elementwise("bar.warp.sync 0xffffffff; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def fetch(pointer: tensor, WORDS: constexpr) -> tl.tuple:
    """1, 2 or 4 aligned words that each thread reads for itself, through the L1 cache.

    Triton would deal a `tl.load` of these addresses to other threads, and pass the results through shared memory.
    """
    words: tl.tuple = ()
    if PTX:
        address = [pointer.to(tl.int64, bitcast=True)]
        if WORDS == 1:
            words = (tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", address, tl.uint32, True, 1),)
        elif WORDS == 2:
            words = tl.inline_asm_elementwise(
                "ld.global.nc.v2.b32 {$0, $1}, [$2];", "=r,=r,l", address, (tl.uint32, tl.uint32), True, 1
            )
        else:
            words = tl.inline_asm_elementwise(
                "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];",
                "=r,=r,=r,=r,l",
                address,
                (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
                True,
                1,
            )
    else:
        for i in tl.static_range(WORDS):
            words += (tl.load(pointer.to(tl.pointer_type(tl.uint32)) + i),)
    return words


@triton.jit
def look_up(table: tensor, index: tensor, WORDS: constexpr) -> tl.tuple:
    """An entry of WORDS words from a table of them."""
    return fetch(table + WORDS * index, WORDS)


@triton.jit
def narrowed(value: tensor, DTYPE: constexpr) -> tensor:
    """float32 to the nearest value of DTYPE."""
    if DTYPE.is_bf16() and _INTERPRETED:  # the interpreter's own conversion truncates
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result
