"""ChatGLM's int8 and int4: signed codes with one scale for each row."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import nibbles, planar
from packweight.formats.format import Format, Options, Shape
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix

# Flipping the top bit of each code turns two's complement into the planar offset form, and back.
_SIGN_BITS = {"int8": 0x80, "int4": 0x88}
_CODES_PER_BYTE = {"int8": 1, "int4": 2}


def from_stored(name: str, codes: Tensor, scales: Tensor) -> PackedMatrix:
    """`codes` is int8 [..., out, in], or [..., out, in / 2] for int4. `scales` is [..., out]."""
    per_byte = _CODES_PER_BYTE[name]
    layout = Layout(name, f"uint{8 // per_byte}", codes.shape[-1] * per_byte, planar.FLOAT_NAMES[scales.dtype])
    data = F.pad(codes.view(torch.uint8), (0, layout.stored_columns // per_byte - codes.shape[-1]))
    data ^= _SIGN_BITS[name]
    data = nibbles.to_planar(data) if name == "int4" else data
    return PackedMatrix(layout, planar.join_rows(layout, [scales[..., None]], data))


def to_stored(parts: Sequence[PackedMatrix]) -> tuple[Tensor, Tensor]:
    """The codes and the scales of untiled matrices of one format, joined along their rows."""
    codes, scales = [], []
    for part in parts:
        layout = part.layout
        _check_even(layout.format, layout.columns)
        data = part.rows[..., layout.header_bytes :]
        data = nibbles.from_planar(data) if layout.format == "int4" else data
        codes.append(data[..., : layout.columns // _CODES_PER_BYTE[layout.format]] ^ _SIGN_BITS[layout.format])
        scales.append(planar.header_field(part, 0, 1, planar.FLOAT_TYPES[layout.scales])[..., 0])
    return torch.cat(codes, dim=-2).view(torch.int8), torch.cat(scales, dim=-1)


def encode(weight: Tensor, name: str) -> PackedMatrix:
    """Both divisions are made in the weight's own dtype, as ChatGLM makes them, but the quotient is clamped."""
    columns, per_byte = weight.shape[-1], _CODES_PER_BYTE[name]
    _check_even(name, columns)
    largest = 2 ** (8 // per_byte - 1) - 1
    rows = weight.reshape(-1, columns)
    scales = rows.new_empty(len(rows), dtype=weight.dtype if weight.dtype in planar.FLOAT_NAMES else torch.float32)
    codes = rows.new_empty(len(rows), columns // per_byte, dtype=torch.int8)
    for piece in nibbles.pieces(len(rows), columns, rows.device):
        values = rows[piece].float()
        scales[piece] = values.abs().amax(-1) / largest
        quotients = (values / scales[piece, None].float()).to(scales.dtype).float()
        levels = quotients.nan_to_num_(0.0).round_().clamp_(-largest, largest).to(torch.int8)
        codes[piece] = levels if per_byte == 1 else levels[:, ::2] << 4 | levels[:, 1::2] & 0x0F
    return from_stored(name, codes.view(*weight.shape[:-1], -1), scales.view(weight.shape[:-1]))


def _check_even(name: str, columns: int) -> None:
    if columns % _CODES_PER_BYTE[name]:
        raise PackweightError(f"int4 needs an even number of inputs, not {columns}; use int8 or nf4, or skip the layer")


class ChatGlmFormat(Format):
    encoder = encode

    def fits(self, columns: int) -> bool:
        return columns % _CODES_PER_BYTE[self.name] == 0

    def nbytes(self, shape: Shape, options: Options) -> int:
        return math.prod(shape[:-1]) * (shape[-1] // _CODES_PER_BYTE[self.name] + 2)
