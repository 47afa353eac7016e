"""The options of all encoders, for editors and type checkers. docs/formats.md says which format takes which."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from torch import Tensor


class FormatOptions(TypedDict, total=False):
    blocksize: int  # nf4 and fp4: the values that share a scale
    nested: bool  # nf4 and fp4: whether the scales are quantized too
    p: int  # HIGGS: the values that are rounded together
    group_size: int  # HIGGS, w4a16 and w8a16: the values that share a scale
    symmetric: bool  # w4a16 and w8a16: False gives each group a zero point
    hadamard_size: int  # HIGGS: the values that are rotated together
    recipe: Sequence[tuple[int, float, int]]  # EXL2: the bits, the share of the inputs and the group size of each run


class TensorOptions(FormatOptions, total=False):
    bits: float  # EXL2: the budget for each weight
    importance: "Tensor"  # how much each input matters
    calibration: "Tensor"  # the layer's inputs, [tokens, in], for error feedback
