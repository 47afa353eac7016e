"""The types that a GGUF file can name for its keys and its tensors, and the room that they take."""

from packweight.formats.blocks import GGUF_BLOCKS, Block

# The types of a key's value. Numbers have their code in `struct` and numpy.
STRING, ARRAY = 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

# fmt: off
TYPE_NAMES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k",
    16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s", 23: "iq4_xs",
    24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 29: "iq1_m", 30: "bf16",
    34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0", 43: "f8_e4m3",
}
# fmt: on
TYPE_IDS = {name: number for number, name in TYPE_NAMES.items()}

_VALUE_SIZES = {"f64": 8, "f32": 4, "f16": 2, "bf16": 2, "f8_e4m3": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8}
FILE_BLOCKS = GGUF_BLOCKS | {name: Block(1, size) for name, size in _VALUE_SIZES.items()}

# Beside a weight `X.weight` of these types, a tensor `X.scale` multiplies the product.
SCALED_TYPES = ("nvfp4", "f8_e4m3")

# The (offset, width) of each number in a block that a big-endian file reverses. IQ1 to IQ3 have no agreed form.
SWAPPED_FIELDS: dict[str, list[tuple[int, int]]] = {
    **{name: [(0, size)] for name, size in _VALUE_SIZES.items()},
    **{name: [(0, 2)] for name in ("q4_0", "q8_0", "iq4_nl", "q1_0", "q2_0")},
    **{name: [(0, 2), (2, 2)] for name in ("q4_1", "q4_k", "q5_k", "iq4_xs")},
    **{name: [(GGUF_BLOCKS[name].odd_offset, 2)] for name in ("q3_k", "q6_k", "tq1_0", "tq2_0")},
    "q5_0": [(0, 2), (2, 4)],
    "q5_1": [(0, 2), (2, 2), (4, 4)],
    "q2_k": [(80, 2), (82, 2)],
    "mxfp4": [],
    "nvfp4": [],
}
