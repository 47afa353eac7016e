"""What every loop does with a decoder: find rows, decode spans of them, and join the spans into a tile."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.formats import tiling
from packweight.kernels.triton.fields import Cursor, Tables, advance, element, half, joined, single, table_entry, word
from packweight.kernels.triton.instructions import byte_as_float, narrowed
from packweight.kernels.triton.operands import WeightArguments
from packweight.kernels.triton.pairs import scaled_pairs

TILE_ROWS = constexpr(tiling.TILE_ROWS)


@triton.jit
def find_rows(weight: WeightArguments, expert: tensor, row: tensor, FORM: constexpr) -> Cursor:
    """A cursor at the start of these rows. Others stand in for rows past the end, so no load is masked."""
    if FORM.whole_tiles:
        stride = tl.cast(TILE_ROWS, tl.int32)
        lane = row % TILE_ROWS
        tiles = weight.rows // TILE_ROWS
        first = (tl.cast(expert, tl.int64) * tiles + tl.minimum(row // TILE_ROWS, tiles - 1)) * TILE_ROWS
    else:
        row = tl.minimum(row, weight.rows - 1)
        stride = tl.where(row < weight.tiled_rows, TILE_ROWS, 1)
        lane = row & (stride - 1)
        first = tl.cast(expert, tl.int64) * weight.rows + (row - lane)
    ALIGNED: constexpr = tl.uint32 if FORM.alignment == 4 else tl.uint16 if FORM.alignment == 2 else tl.uint8
    return Cursor((weight.data + first * weight.row_bytes).to(tl.pointer_type(ALIGNED)), stride, lane)


@triton.jit
def _header_scale(weight: WeightArguments, row: Cursor, shared: tensor, index: tensor, FORM: constexpr) -> tensor:
    if FORM.scales == "f32" or FORM.scales == "divisor":
        scale = single(word(row, 4 * index))
    elif FORM.scales == "f16":
        scale = half(element(row, 0, index, 16))
    elif FORM.scales == "bf16":
        scale = single(element(row, 0, index, 16) << 16)
    elif FORM.scales == "nested":
        code = element(row, weight.byte_codes_at, index, 8) & 255
        factor = single(word(row, 4 + 4 * (index // (FORM.nested_step // FORM.scale_step))))
        scale = table_entry(shared + weight.scale_table_at, code) * factor + single(word(row, 0))
    else:
        root = (element(row, 0, index, 4) & 15).to(tl.float32) + 1
        scale = (root * root * table_entry(shared + weight.scale_table_at, index)).to(tl.float16).to(tl.float32)
    return scale


@triton.jit
def decode_blocks(
    weight: WeightArguments, tables: Tables, row: Cursor, span: tensor, DECODER: constexpr, FORM: constexpr
) -> tl.tuple:
    """The decoder's results [spans, rows]. The last span stands in for any after it."""
    span = tl.minimum(span, weight.spans - 1)
    block = advance(row, weight.header_bytes + span // FORM.parts * FORM.block_bytes)
    return DECODER(block, span & FORM.parts - 1, tables)


@triton.jit
def add_header(
    blocks: tl.tuple, weight: WeightArguments, tables: Tables, row: Cursor, span: tensor, FORM: constexpr
) -> tl.tuple:
    """The results of decode_blocks, and the header's scales. `zero` becomes a tuple that divides the span."""
    codes, zero, scales, offsets = blocks
    span = tl.minimum(span, weight.spans - 1)
    header: tl.tuple = ()
    zeros: tl.tuple = ()
    if FORM.scales == "divisor":
        divisor = _header_scale(weight, row, tables.shared, 0, FORM)
        if FORM.exact:
            scales = [tl.div_rn(scale, divisor) for scale in scales]
        else:
            header = (1 / divisor,)
    elif FORM.scales != "none":
        for column in tl.static_range(0, constexpr(FORM.span), constexpr(FORM.scale_step)):
            index = (span * FORM.span + column) // FORM.scale_step
            header += (_header_scale(weight, row, tables.shared, index, FORM),)
            if FORM.zero_points:
                zeros += (byte_as_float(element(row, weight.byte_codes_at, index, 8), 0, 0.0),)
    if not FORM.zero_points:
        zeros = (zero,)
    return codes, zeros, scales, offsets, header


@triton.jit
def decode_spans(
    weight: WeightArguments, tables: Tables, row: Cursor, span: tensor, DECODER: constexpr, FORM: constexpr
) -> tl.tuple:
    return add_header(decode_blocks(weight, tables, row, span, DECODER, FORM), weight, tables, row, span, FORM)


@triton.jit
def span_values(decoded: tl.tuple, FORM: constexpr) -> tl.tuple:
    """The float32 weights of decode_spans, one tensor for each column of a span."""
    codes, zeros, scales, offsets, header = decoded
    values: tl.tuple = ()
    for i in tl.static_range(constexpr(FORM.span)):
        zero = zeros[i * len(zeros) // FORM.span]
        value = codes[i] if len(codes) == FORM.span else byte_as_float(codes[i // 4], i % 4, zero)
        if len(offsets) > 0:
            value = tl.fma(value, scales[i * len(scales) // FORM.span], offsets[i * len(offsets) // FORM.span])
        elif len(scales) > 0:
            value *= scales[i * len(scales) // FORM.span]
        if len(header) > 0:
            value *= header[i * len(header) // FORM.span]
        if FORM.exact and FORM.rounding != "f32":
            value = narrowed(value, tl.float16 if FORM.rounding == "f16" else tl.bfloat16).to(tl.float32)
        values += (value,)
    return values


@triton.jit
def span_weights(decoded: tl.tuple, FORM: constexpr, DTYPE: constexpr) -> tensor:
    """The weights of decode_spans, with a last dimension for the columns of a span."""
    if FORM.exact or DTYPE.is_fp32() or len(decoded[0]) == FORM.span:
        weights = narrowed(joined(span_values(decoded, FORM)), DTYPE)
    else:
        weights = joined(scaled_pairs(decoded, DTYPE))
    return weights


@triton.jit
def decode_tile(
    weight: WeightArguments,
    tables: Tables,
    rows: Cursor,
    span: tensor,
    DECODER: constexpr,
    FORM: constexpr,
    DTYPE: constexpr,
) -> tensor:
    """The weights [rows, spans * span] at a cursor [1, rows]."""
    tile = span_weights(decode_spans(weight, tables, rows, span[:, None], DECODER, FORM), FORM, DTYPE)
    return tile.permute(1, 0, 2).reshape(tile.shape[1], span.shape[0] * FORM.span)
