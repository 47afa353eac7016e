"""Weights for tensor cores, made two at a time in the halves of a word."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.kernels.triton.fields import half, single
from packweight.kernels.triton.instructions import PTX, narrowed, permute_bytes

_LARGEST_HALF = constexpr(65504.0)


@triton.jit
def halves(pair: tensor, DTYPE: constexpr) -> tl.tuple:
    return pair.to(tl.uint16).to(DTYPE, bitcast=True), (pair >> 16).to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def _paired(low: tensor, high: tensor, DTYPE: constexpr) -> tensor:
    if PTX:
        CONVERT: constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
        pair = tl.inline_asm_elementwise(CONVERT, "=r,f,f", [low, high], tl.uint32, True, 1)
    else:
        low, high = narrowed(low, DTYPE).to(tl.uint16, bitcast=True), narrowed(high, DTYPE).to(tl.uint16, bitcast=True)
        pair = high.to(tl.uint32) << 16 | low
    return pair


@triton.jit
def _twice(value: tensor, DTYPE: constexpr) -> tensor:
    value = tl.cast(value, tl.float32)
    return _paired(value, value, DTYPE)


@triton.jit
def unpack_pair(pair: tensor, DTYPE: constexpr) -> tl.tuple:
    """Both halves as float32."""
    if DTYPE.is_bf16():
        low, high = single(pair << 16), single(pair >> 16 << 16)
    else:
        low, high = half(pair), half(pair >> 16)
    return low, high


@triton.jit
def _multiply_add(a: tensor, b: tensor, c: tensor, DTYPE: constexpr) -> tensor:
    if PTX:
        FMA: constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if DTYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(FMA, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        x, y, z = unpack_pair(a, DTYPE), unpack_pair(b, DTYPE), unpack_pair(c, DTYPE)
        result = _paired(x[0] * y[0] + z[0], x[1] * y[1] + z[1], DTYPE)
    return result


@triton.jit
def _steps(zero: tensor, scale: tensor, DTYPE: constexpr) -> tl.tuple:
    """Pairs `unit`, `centre` and `rest`, with `(placed byte * unit + centre) * rest = (byte - zero) * scale`.

    A byte under 0x64 is the float16 1024 + byte. Under zeros, it is the bfloat16 byte * 2^-133. The first step is
    exact, and gives (byte - zero) / 64, which keeps a small scale out of float16's subnormals. Where the rest would
    then be too large for float16, it gives (byte - zero) * 32.
    """
    if DTYPE.is_bf16():
        unit, centre, rest = tl.cast(0x7F007F00, tl.uint32), _twice(zero * (-1 / 64), DTYPE), scale * 64  # 2^127
    else:
        large = tl.abs(scale) >= 512
        unit = tl.where(large, 0x50005000, 0x24002400).to(tl.uint32)
        centre = tl.where(large, _twice((1024 + zero) * -32, DTYPE), _twice((1024 + zero) * (-1 / 64), DTYPE))
        # Beyond the limit, only weights of zero fit, and infinity would make them NaN.
        rest = tl.where(large, tl.clamp(scale * (1 / 32), -_LARGEST_HALF, _LARGEST_HALF), scale * 64)
    return unit, centre, _twice(rest, DTYPE)


@triton.jit
def scaled_pairs(decoded: tl.tuple, DTYPE: constexpr) -> tl.tuple:
    """The weights of a span of integer codes, with scales and offsets rounded to DTYPE."""
    codes, zeros, scales, offsets, header = decoded
    GROUPS: constexpr = max(len(scales), len(header))
    TOP: constexpr = 0 if DTYPE.is_bf16() else 0x64
    values: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        scale = scales[group * len(scales) // GROUPS] if len(scales) > 0 else 1.0
        if len(header) > 0:
            scale *= header[group * len(header) // GROUPS]
        unit, centre, rest = _steps(zeros[group * len(zeros) // GROUPS], scale, DTYPE)
        offset = _twice(offsets[group] if len(offsets) > 0 else 0.0, DTYPE)
        for i in tl.static_range(2 * group * len(codes) // GROUPS, 2 * (group + 1) * len(codes) // GROUPS):
            # With the operands the other way round, the assembler reloads the selector before most uses.
            pair = permute_bytes(TOP, codes[i // 2], 0x0504 + 0x202 * (i % 2))
            pair = _multiply_add(pair, unit, centre, DTYPE)
            values += halves(_multiply_add(pair, rest, offset, DTYPE), DTYPE)
    return values
