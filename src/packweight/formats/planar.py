"""The in-memory form of the integer and table codes outside GGUF: bit planes behind a header of scales.

A block holds 32 codes of b bits. Their bits are dealt to planes of 8, 4, 2 or 1 bits, widest plane and lowest bits
first (6 = 4 + 2). A plane of w bits takes 4w bytes, and has code v in byte `v % 4w` at bit `w * (v // 4w)`.
So one shift and one mask turn a 32-bit word into four consecutive codes, one to a byte.

    uint<b>    code - 2^(b-1), or the code less its zero point from the header
    table<b>   table[code]
    pair<b>    a code of 2b bits gives two neighbours: table[2 * code] and table[2 * code + 1]
    mixed      a run of uint8 blocks, then of uint6, 5, 4, 3 and 2; the shared `runs` counts the blocks in each

Each value is multiplied by its scale from the header (see Layout).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FLOAT_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
BLOCK_CODES = 32


def _plane_widths(bits: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if bits & width]


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., 32n] to bytes [..., 4 * bits * n]."""
    blocks = codes.unflatten(-1, (-1, BLOCK_CODES))
    planes = []
    for width in _plane_widths(bits):
        fields = (blocks & (2**width - 1)).unflatten(-1, (8 // width, 4 * width))
        planes.append((fields << _shifts(width, codes.device)).sum(-2, dtype=torch.uint8))
        blocks = blocks >> (width % 8)
    return torch.cat(planes, dim=-1).flatten(-2)


def unpack_codes(data: Tensor, bits: int) -> Tensor:
    """The inverse of pack_codes."""
    widths = _plane_widths(bits)
    planes = data.unflatten(-1, (-1, 4 * bits)).split([4 * width for width in widths], dim=-1)
    codes, low_bits = torch.zeros((), dtype=torch.uint8, device=data.device), 0
    for width, plane in zip(widths, planes, strict=True):
        fields = (plane[..., None, :] >> _shifts(width, data.device)) & (2**width - 1)
        codes = codes | fields.flatten(-2) << low_bits
        low_bits += width
    return codes.flatten(-2)


def pack_nibbles(values: Tensor) -> Tensor:
    """Two values to a byte, lowest first, as a header holds `squared` scales."""
    values = F.pad(values, (0, values.shape[-1] % 2))
    return values[..., ::2] | values[..., 1::2] << 4


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def join_rows(layout: Layout, header: list[Tensor], codes: Tensor) -> Tensor:
    """Rows from the header's fields (any dtypes, each [..., out, n]) and the packed codes, both padded with zeros."""
    rows = codes.new_zeros(*codes.shape[:-1], layout.row_bytes)
    fields = torch.cat([field.flatten().view(torch.uint8).view(*codes.shape[:-1], -1) for field in header], dim=-1)
    rows[..., : fields.shape[-1]] = fields
    rows[..., layout.header_bytes : layout.header_bytes + codes.shape[-1]] = codes
    return rows


def header_fields(layout: Layout, scales: Tensor, zero_points: Tensor | None = None) -> list[Tensor]:
    """For join_rows, from float scales and uint8 zero points [..., out, scale_count]."""
    if zero_points is None:
        return [scales]
    return [F.pad(scales, (0, layout.scale_bytes // scales.itemsize - scales.shape[-1])), zero_points]


def by_step(values: Tensor, layout: Layout, group: int) -> Tensor:
    """[..., scale_count] from one value for each `group` columns, which the layout's step divides."""
    groups = torch.arange(layout.scale_count, device=values.device) * layout.scale_step // group
    return values.index_select(-1, groups.clamp_(max=values.shape[-1] - 1))


def by_column(values: Tensor, layout: Layout) -> Tensor:
    """One value for each step, in a shape that broadcasts to the stored columns."""
    if not layout.scale_step:
        return values
    return values.repeat_interleave(layout.scale_step, dim=-1)[..., : layout.stored_columns]


def header_field(matrix: PackedMatrix, start: int, count: int, dtype: torch.dtype) -> Tensor:
    """`count` values from byte `start` of each row of an untiled matrix."""
    data = matrix.rows[..., start : start + count * dtype.itemsize]
    return data.flatten().clone().view(dtype).view(*data.shape[:-1], count)


def decode_scales(matrix: PackedMatrix) -> Tensor:
    """float32 [out, scale_count] from the headers of an untiled matrix."""
    layout, count = matrix.layout, matrix.layout.scale_count
    if layout.scales in (*FLOAT_TYPES, "divisor"):
        return header_field(matrix, 0, count, FLOAT_TYPES.get(layout.scales, torch.float32)).float()
    if layout.scales == "nested":
        floats = header_field(matrix, 0, 1 + layout.factor_count, torch.float32)
        codes = header_field(matrix, 4 * floats.shape[-1], count, torch.uint8)
        per_factor = layout.nested_step // layout.scale_step if layout.nested_step and layout.scale_step else count
        factors = floats[:, 1:].repeat_interleave(per_factor, dim=-1)[:, :count]
        return matrix.section("nested_map")[codes.int()] * factors + floats[:, :1]
    nibbles = unpack_nibbles(matrix.rows[:, : layout.header_bytes])[:, :count]
    return ((nibbles.float() + 1).square() * matrix.section("step_units")).half().float()


def zero_points(matrix: PackedMatrix) -> Tensor:
    return header_field(matrix, matrix.layout.scale_bytes, matrix.layout.scale_count, torch.uint8)


def decode_values(matrix: PackedMatrix) -> Tensor:
    """float32 [out, stored_columns]: the unscaled values of an untiled matrix."""
    layout = matrix.layout
    data = matrix.rows[:, layout.header_bytes :]
    if layout.codes == "mixed":
        runs, start = [], 0
        for bits, blocks in zip(UINT_WIDTHS, matrix.section("runs").tolist(), strict=True):
            if blocks:
                runs.append(_centred(data[:, start : start + 4 * bits * blocks], bits))
                start += 4 * bits * blocks
        return torch.cat(runs, dim=-1)
    family, bits = layout.codes[:-1], int(layout.codes[-1])
    if layout.zero_points:
        return unpack_codes(data, bits).float() - by_column(zero_points(matrix), layout)
    if family == "uint":
        return _centred(data, bits)
    if family == "table":
        return matrix.section("table")[unpack_codes(data, bits).int()]
    return matrix.section("table").view(-1, 2)[unpack_codes(data, 2 * bits).int()].flatten(-2)


def _centred(data: Tensor, bits: int) -> Tensor:
    return unpack_codes(data, bits).float() - 2 ** (bits - 1)
