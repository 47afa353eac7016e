"""E4M3 weights with a scale for each row, or for each block of a row."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import nibbles, planar
from packweight.formats.format import Format, Options, Shape, layout_bytes
from packweight.formats.layout import Layout, ceil_div, step_of_groups
from packweight.formats.matrix import PackedMatrix

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def refuse_nan(codes: Tensor) -> None:
    """The loop for scaled weights would take it for a number."""
    if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
        raise PackweightError("it holds NaN; the checkpoint is damaged")


def from_stored(name: str, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> PackedMatrix:
    """`codes` [..., out, in] with a scale for each block of rows and columns. Those at the edges may be partial."""
    (outputs, columns), data = codes.shape[-2:], codes.view(torch.uint8)
    refuse_nan(data)
    step = step_of_groups(block[1], columns, smallest=32)
    layout = Layout(name, "f8_e4m3", columns, planar.FLOAT_NAMES[scales.dtype], step)
    of_rows = scales.index_select(-2, torch.arange(outputs, device=scales.device) // block[0])
    return PackedMatrix(layout, planar.join_rows(layout, [planar.by_step(of_rows, layout, block[1])], data))


def to_stored(matrix: PackedMatrix) -> tuple[Tensor, Tensor]:
    """The codes of an untiled matrix, and its scales [..., out, steps]."""
    layout = matrix.layout
    codes = planar.header_field(matrix, layout.header_bytes, layout.columns, torch.float8_e4m3fn)
    return codes, planar.header_field(matrix, 0, layout.scale_count, planar.FLOAT_TYPES[layout.scales])


def encode(weight: Tensor, name: str) -> PackedMatrix:
    """Each row fills the type's range."""
    dtype = weight.dtype if weight.dtype in planar.FLOAT_NAMES else torch.float32
    return _encode(weight, name, weight.shape[-1], dtype)


def _encode(weight: Tensor, name: str, size: int, dtype: torch.dtype) -> PackedMatrix:
    rows, columns, limits = weight.flatten(0, -2), weight.shape[-1], torch.finfo(dtype)
    codes = torch.empty_like(rows, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(len(rows), ceil_div(columns, size), dtype=dtype)
    for piece in nibbles.pieces(len(rows), columns, rows.device):
        blocks = F.pad(rows[piece].float(), (0, -columns % size)).unflatten(-1, (-1, size))
        scales[piece] = (blocks.abs().amax(-1) / _LARGEST).clamp_(limits.tiny, limits.max)
        codes[piece] = (blocks / scales[piece, :, None]).clamp_(-_LARGEST, _LARGEST).flatten(1)[:, :columns]
    return from_stored(name, codes.view(weight.shape), scales.view(*weight.shape[:-1], -1), (1, size))


class Float8Format(Format):
    encoder = encode

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        layout = old.layout
        return _encode(weight, self.name, layout.scale_step or layout.columns, planar.FLOAT_TYPES[layout.scales])

    def unify(self, experts: Sequence[PackedMatrix]) -> list[PackedMatrix] | None:
        step = min((expert.layout.scale_step for expert in experts if expert.layout.scale_step), default=0)
        layout, unified = replace(experts[0].layout, scales="f32", scale_step=step), []
        for expert in experts:
            scales = planar.by_step(planar.decode_scales(expert), layout, expert.layout.scale_step or layout.columns)
            rows = planar.join_rows(layout, [scales], expert.rows[:, expert.layout.header_bytes :])
            unified.append(PackedMatrix(layout, rows))
        return unified

    def nbytes(self, shape: Shape, options: Options) -> int:
        return layout_bytes(Layout(self.name, "f8_e4m3", shape[-1], "f32"), shape)
