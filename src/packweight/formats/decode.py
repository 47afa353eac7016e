"""The reference decoder: the definition that every kernel is tested against."""

import torch
from torch import Tensor

from packweight.formats import planar
from packweight.formats.basis import from_stored
from packweight.formats.blocks import FLOAT_BLOCKS, PLANAR_BLOCKS
from packweight.formats.gguf import decode_blocks
from packweight.formats.gguf.lookup import nvfp4
from packweight.formats.matrix import PackedMatrix
from packweight.formats.tiling import arrange

STORED_FLOATS = {**planar.FLOAT_TYPES, "f8_e4m3": torch.float8_e4m3fn}


def decode(matrix: PackedMatrix) -> Tensor:
    """The float32 weight [out, columns] of one matrix."""
    matrix = arrange(matrix, tiled=False)
    layout = matrix.layout
    if layout.spare_columns:
        return decode(matrix.widened())[:, : layout.columns]
    if layout.codes in PLANAR_BLOCKS:
        values = planar.decode_values(matrix)
    elif layout.codes in FLOAT_BLOCKS:
        values = planar.header_field(matrix, layout.header_bytes, layout.stored_columns, STORED_FLOATS[layout.codes])
    elif layout.scales == "divisor":
        blocks = matrix.rows[:, layout.header_bytes :].reshape(-1, layout.block.size)
        divisors = planar.decode_scales(matrix).repeat_interleave(layout.stored_columns // layout.block.values, dim=0)
        values = nvfp4(blocks, divisors).view(-1, layout.stored_columns)
    else:
        blocks = matrix.rows[:, layout.header_bytes :].reshape(-1, layout.block.size)
        values = decode_blocks(layout.codes, blocks).view(-1, layout.stored_columns)
    values = values.float()
    if layout.scales != "none":
        scales = 1 if layout.scales == "divisor" else planar.by_column(planar.decode_scales(matrix), layout)
        values = (values * scales).to(planar.FLOAT_TYPES[layout.rounding]).float()
    return from_stored(values, matrix)
