"""The geometry of every kind of block that a packed row can hold."""

from typing import NamedTuple


class Block(NamedTuple):
    values: int
    size: int
    # A block is 32-bit words and at most one field of `size % 4` bytes, which starts here.
    odd_offset: int = 0


GGUF_BLOCKS = {
    "q4_0": Block(32, 18),
    "q4_1": Block(32, 20),
    "q5_0": Block(32, 22),
    "q5_1": Block(32, 24),
    "q8_0": Block(32, 34),
    "q2_k": Block(256, 84),
    "q3_k": Block(256, 110, odd_offset=108),
    "q4_k": Block(256, 144),
    "q5_k": Block(256, 176),
    "q6_k": Block(256, 210, odd_offset=208),
    "iq1_s": Block(256, 50),
    "iq1_m": Block(256, 56),
    "iq2_xxs": Block(256, 66),
    "iq2_xs": Block(256, 74),
    "iq2_s": Block(256, 82),
    "iq3_xxs": Block(256, 98),
    "iq3_s": Block(256, 110),
    "iq4_nl": Block(32, 18),
    "iq4_xs": Block(256, 136),
    "tq1_0": Block(256, 54, odd_offset=52),
    "tq2_0": Block(256, 66, odd_offset=64),
    "mxfp4": Block(32, 17),
    "nvfp4": Block(64, 36),
    "q1_0": Block(128, 18),
    "q2_0": Block(64, 18),
}

# Files store these value by value. In memory, rows are padded with zeros to whole blocks.
FLOAT_BLOCKS = {"f8_e4m3": Block(32, 32), "f16": Block(32, 64), "bf16": Block(32, 64), "f32": Block(32, 128)}

UINT_WIDTHS = (8, 6, 5, 4, 3, 2)

# The in-memory form of every format outside GGUF; planar.py says what the bits mean.
PLANAR_BLOCKS = {
    **{f"uint{bits}": Block(32, 4 * bits) for bits in UINT_WIDTHS},
    **{f"table{bits}": Block(32, 4 * bits) for bits in (2, 3, 4)},
    **{f"pair{bits}": Block(64, 8 * bits) for bits in (2, 3, 4)},
    # Runs of uint blocks. Their sizes vary, but all are whole words, which is all that tiling needs to know.
    "mixed": Block(32, 4),
}

BLOCKS = GGUF_BLOCKS | FLOAT_BLOCKS | PLANAR_BLOCKS
