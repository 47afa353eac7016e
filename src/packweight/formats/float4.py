"""NVFP4 and MXFP4 from folders, where a byte holds two neighbours and the scales lie apart, as GGUF's blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import nibbles, planar
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix

GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32}


def from_nvfp4(codes: Tensor, scales: Tensor, overall: Tensor, divides: bool) -> PackedMatrix:
    """`overall` is one float32 for the matrix, or for each expert, that multiplies or divides the E4M3 scales."""
    scales = scales.view(torch.uint8)
    if scales.max() >= 0x7F:
        raise PackweightError("its scales are negative or NaN; the checkpoint is damaged")
    if divides and not overall.all():
        raise PackweightError("its global scale is zero; the checkpoint is damaged")
    layout = Layout("nvfp4", "nvfp4", 2 * codes.shape[-1], "divisor" if divides else "f32")
    header = overall.float().view(-1, 1).repeat_interleave(codes.shape[-2], dim=0)
    return PackedMatrix(layout, planar.join_rows(layout, [header], _blocks(layout, codes, scales)))


def from_mxfp4(codes: Tensor, exponents: Tensor) -> PackedMatrix:
    exponents = exponents.view(torch.uint8)
    if exponents.max() == 0xFF:
        raise PackweightError("its scales hold NaN; the checkpoint is damaged")
    layout = Layout("mxfp4", "mxfp4", 2 * codes.shape[-1])
    return PackedMatrix(layout, _blocks(layout, codes, exponents))


def _blocks(layout: Layout, codes: Tensor, scales: Tensor) -> Tensor:
    """Byte j of a group holds code j in its low nibble, and the code half a group on in its high one."""
    size, blocks = GROUP_SIZES[layout.codes], layout.stored_columns // layout.block.values
    rows, scales = codes.flatten(0, -2), scales.flatten(0, -2)
    result = rows.new_empty(len(rows), blocks, layout.block.size)
    for piece in nibbles.pieces(len(rows), rows.shape[1], rows.device):
        pairs = F.pad(rows[piece], (0, layout.stored_columns // 2 - rows.shape[1])).unflatten(-1, (-1, 2, size // 4))
        first, second = (half.contiguous() for half in pairs.unbind(-2))
        even, odd = first & 0x0F | second << 4, first >> 4 | second & 0xF0
        data = (even.short() | odd.short() << 8).view(torch.uint8).view(len(pairs), blocks, -1)
        own = F.pad(scales[piece], (0, layout.stored_columns // size - scales.shape[1])).view(len(pairs), blocks, -1)
        result[piece] = torch.cat([own, data], dim=-1)
    return result.view(*codes.shape[:-1], -1)
