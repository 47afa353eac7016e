"""GGUF's block types and floats as formats."""

from dataclasses import replace

import torch
from torch import Tensor

from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.format import Choice, Format, Options, Shape, layout_bytes, multiply_fields
from packweight.formats.gguf.encode import encode
from packweight.formats.gguf.grids import GRID_NAMES
from packweight.formats.gguf.search import WRITABLE_TYPES
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.planar import FLOAT_TYPES, join_rows

# A budget takes the first list whose types fit a weight's rows.
_CANDIDATES = (
    ("iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"),
    ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0"),
    ("f16",),
)
# The bytes of a block that hold its float16 scale, and its minimum if it has one. MXFP4 has only powers of two.
_SCALE_BYTES = {name: slice(0, 2) for name in WRITABLE_TYPES if name != "mxfp4"} | {
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), slice(0, 4)),
    **dict.fromkeys(("q3_k", "q6_k", "tq1_0", "tq2_0"), slice(-2, None)),
    "q2_k": slice(-4, None),
}


class GGUFFormat(Format):
    encoder = encode
    in_gguf = True
    budget = "gguf"
    alternatives = f"the GGUF types that it writes are {', '.join(WRITABLE_TYPES)}"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.writable = name in WRITABLE_TYPES or name in FLOAT_BLOCKS
        self.lossless = name in FLOAT_TYPES
        self.is_slow = name in GRID_NAMES
        self.scales_rows = name in _SCALE_BYTES

    @property
    def takes_calibration(self) -> bool:
        return self.name in GGUF_BLOCKS

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        if self.name != "f8_e4m3" or old.layout.scales == "none":
            return self.encode(weight)
        # Each matrix fills the type's range again. Without its scale, most weights would be subnormal or zero.
        limit = torch.finfo(torch.float8_e4m3fn).max
        scales = (weight.abs().amax((-2, -1), keepdim=True) / limit).clamp_(min=torch.finfo(torch.float32).tiny)
        plain = self.encode((weight / scales).clamp_(-limit, limit))
        layout = replace(plain.layout, scales="f32")
        return PackedMatrix(layout, join_rows(layout, [scales.repeat_interleave(weight.shape[-2], dim=-2)], plain.rows))

    def with_gains(self, matrix: PackedMatrix, gains: Tensor) -> PackedMatrix:
        rows = matrix.rows.clone()
        blocks = rows.unflatten(-1, (-1, matrix.layout.block.size))
        multiply_fields(blocks[..., _SCALE_BYTES[self.name]], torch.float16, gains[..., None, None])
        return PackedMatrix(matrix.layout, rows, matrix.shared)

    def fits(self, columns: int) -> bool:
        return self.name in FLOAT_BLOCKS or columns % GGUF_BLOCKS[self.name].values == 0

    def nbytes(self, shape: Shape, options: Options) -> int:
        return layout_bytes(Layout(self.name, self.name, shape[-1]), shape)

    def candidates(self, shape: Shape, options: Options) -> list[Choice]:
        names = next(names for names in _CANDIDATES if GGUF_FORMATS[names[0]].fits(shape[-1]))
        return [Choice(GGUF_FORMATS[name], options) for name in names]


GGUF_FORMATS = {name: GGUFFormat(name) for name in GGUF_BLOCKS | FLOAT_BLOCKS}
