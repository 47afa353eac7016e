"""One decoder for each kind of block. The loops take it as a compile-time argument.

A decoder reads a *span*, 32 or 64 consecutive values, for each element of a 2-D tensor of spans and rows:

    decoder(block, part, tables) -> codes, zero, scales, offsets         value = (code - zero) * scale + offset

`block` is a Cursor at the start of the span's block, and `part` counts the spans before it in that block. `codes` is a
tuple of words with one unsigned code in each byte, so that one integer instruction works on four values; where a
value is no small integer, it is a tuple of float32 values instead. `scales` and `offsets` are tuples that divide the
span evenly among their entries, and may be empty. Every step is exact, or rounds as the reference decoder does,
except that the fast mode hands table types their levels rounded to bytes (see tables.py).
"""

from typing import NamedTuple

from triton import JITFunction

from packweight.formats.blocks import BLOCKS
from packweight.kernels.triton.decoders import floats, i_quants, k_quants, lookup, planar, simple


class Decoder(NamedTuple):
    function: JITFunction
    span: int


# Spans of 64 are for blocks in which two runs of 32 values share their bytes.
_WIDE = ("q4_k", "q5_k", "nvfp4", "pair2", "pair3", "pair4")

DECODERS = {
    name: Decoder(getattr(family, name), 64 if name in _WIDE else 32)
    for family in (simple, k_quants, i_quants, lookup, floats, planar)
    for name in BLOCKS
    if hasattr(family, name)
}
