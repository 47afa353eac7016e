"""The product with many tokens and whole tiles. Decoded weights go to the tensor cores in registers.

A program takes 128 rows, so that it reads few activations for each weight. Its warps split the rows, and each quad
decodes the same four spans (see fragments.py). A first launch puts the activations in that order, so that they can be
copied into shared memory as they are, ahead of their use.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.kernels.triton.experts import Groups, find_tokens
from packweight.kernels.triton.fragments import PIECE, as_operand, pieces
from packweight.kernels.triton.instructions import narrowed, opaque
from packweight.kernels.triton.launch import capability, launch, processors
from packweight.kernels.triton.operands import Operand, WeightArguments
from packweight.kernels.triton.spans import decode_spans, find_rows, span_weights
from packweight.kernels.triton.split_sums import SplitSums
from packweight.kernels.triton.tables import find_tables

_WARPS = constexpr(8)
_ROWS = constexpr(16 * _WARPS.value)
_DEPTH = constexpr(4 * PIECE.value)
_BLOCK = constexpr(1024)


@triton.jit
def _to_quad_order(out: tensor, x: tensor, inputs: tensor, outputs: tensor, SPAN: constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(x + token * inputs + column, column < inputs, other=0.0)
    values = values.reshape(_BLOCK // (4 * SPAN), 4, SPAN // 2, 2).permute(0, 2, 1, 3).reshape(_BLOCK)
    tl.store(out + token * outputs + column, values, column < outputs)


def in_quad_order(x: Tensor, span: int) -> Tensor:
    """Stored columns, padded with zeros to a multiple of four spans."""
    out = x.new_empty(x.shape[0], ceil_div(x.shape[1], 4 * span) * 4 * span)
    launch(_to_quad_order, (len(x), ceil_div(out.shape[1], _BLOCK.value), 1), out, x, x.shape[1], out.shape[1], span)
    return out


@triton.jit(do_not_specialize=["tokens", "slots", "steps", "experts"])
def _register_gemm(
    out: tensor,
    x: tensor,
    bias: tensor,
    weight: WeightArguments,
    DECODER: constexpr,
    FORM: constexpr,
    tokens: tensor,
    inputs: tensor,
    out_stride: tensor,
    slots: tensor,
    steps: tensor,
    m_sizes: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    TOKENS: constexpr,
    DOTS: constexpr,
) -> None:
    expert, first, stop = find_tokens(tl.program_id(0) % slots, tokens, m_sizes, experts, TOKENS, EXPERTS)
    if first >= stop:
        return
    first_row, split = tl.program_id(0) // slots * _ROWS, tl.program_id(1)
    thread = tl.arange(0, 32 * _WARPS)[:, None]
    tables = find_tables(weight, expert, FORM)
    rows = find_rows(weight, expert, first_row + thread // 4 * 2 + tl.arange(0, 2)[None, :], FORM)
    token, count = tl.arange(0, TOKENS // DOTS)[None, :], (stop - first).to(tl.int32)
    x += first * inputs
    sums: tl.tuple = ()
    for _ in tl.static_range(DOTS):
        sums += (tl.zeros((_ROWS, TOKENS // DOTS), tl.float32),)
    ahead = decode_spans(weight, tables, rows, 4 * split * steps + thread % 4, DECODER, FORM)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(weight.spans, 4))):
        decoded = ahead  # the next spans are on their way from memory while these are multiplied
        ahead = decode_spans(weight, tables, rows, 4 * step + 4 + thread % 4, DECODER, FORM)
        weights = pieces(span_weights(decoded, FORM, x.dtype.element_ty))
        for i in tl.static_range(len(weights)):
            left, start = as_operand(weights[i]).reshape(_ROWS, _DEPTH), x + step * 4 * FORM.span + i * _DEPTH
            further: tl.tuple = ()
            for j in tl.static_range(DOTS):
                # Tokens repeat to fill the tile. With a mask, the assembler has the loop wait for `ahead` at its top.
                mine = (token + j * (TOKENS // DOTS)) % count
                right = tl.load(start + (mine * inputs + tl.arange(0, _DEPTH)[:, None]))
                # Unless the sums are used at once, Triton 3.6 overwrites weights that wgmma has yet to read.
                further += (opaque(tl.dot(left, right, sums[j])),)
            sums = further
    row = first_row + tl.arange(0, _ROWS)[:, None]
    for j in tl.static_range(DOTS):
        total = sums[j].reshape(_WARPS, 2, 8, TOKENS // DOTS).permute(0, 2, 1, 3).reshape(sums[j].shape)
        if bias is not None:
            total += tl.load(bias + expert * weight.rows + row, row < weight.rows).to(tl.float32)
        mine = token + j * (TOKENS // DOTS)
        target = out + (split * tokens + first + mine) * out_stride + row
        tl.store(target, narrowed(total, out.dtype.element_ty), (mine < count) & (row < weight.rows))


def register_gemm(out: Tensor, x: Tensor, matrix: Operand, bias: Tensor | None, groups: Groups) -> None:
    """`x` is of a 16-bit type, and `in_quad_order` for the matrix's span."""
    (tokens, inputs), form = x.shape, matrix.form
    each = ceil_div(tokens, groups.experts)
    is_hopper = capability(x.device) == 90
    size = 32 if each <= 32 else 64 if each <= 64 or not is_hopper else 128
    dots = 1 if is_hopper else size // 16  # with more tokens in an mma product, Triton would deal them out to warps
    slots = groups.slots(tokens, size)
    programs = slots * ceil_div(out.shape[1], _ROWS.value)
    crowd = 2 if size <= 64 and form.span == 32 else 1  # programs that fit on a processor
    room = crowd * processors(x.device) // programs if groups.m_sizes is None else 1
    sums = SplitSums(out, bias, inputs // (4 * form.span), room)
    launch(
        _register_gemm,
        (programs, sums.count, 1),
        *(sums.target, x, sums.bias, *matrix),
        *(tokens, inputs, sums.target.stride(0), slots, sums.steps_each),
        *(*groups.arguments(), size, dots),
        num_warps=_WARPS.value,
        num_stages=3,
        **({} if is_hopper else {"maxnreg": 255}),  # or the assembler may spill to stay within 128
    )
    sums.finish()
