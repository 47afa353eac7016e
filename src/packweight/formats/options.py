"""The options of all encoders, for editors and type checkers. docs/formats.md says which format takes which."""

from collections.abc import Sequence
from typing import TypedDict


class FormatOptions(TypedDict, total=False):
    blocksize: int  # nf4 and fp4: the values that share a scale
    nested: bool  # nf4 and fp4: whether the scales are quantized too
    p: int  # HIGGS: the values that are rounded together
    group_size: int  # HIGGS: the values that share a scale
    hadamard_size: int  # HIGGS: the values that are rotated together
    recipe: Sequence[tuple[int, float, int]]  # EXL2: the bits, the share of the inputs and the group size of each run
