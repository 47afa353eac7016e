"""Handing decoded weights to tensor cores in the registers that hold them.

A warp's threads form 8 quads. A tensor core takes a line of an operand from each quad, and 2 values in turn from the
quad's threads. So when these decode four neighbouring spans, they hold just what it expects, once the columns are
taken in *quad order*: the first pair of each span, then the second pair of each, and so on.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from packweight.kernels.triton.instructions import opaque

# Spans of 64 are multiplied in two pieces, so that fewer weights wait in registers.
PIECE = constexpr(32)


@triton.jit
def pieces(values: tensor) -> tl.tuple:
    """From [threads, lines, span] to a tensor [threads, lines, PIECE] for each piece."""
    if values.shape[2] == PIECE:
        result: tl.tuple = (values,)
    else:
        result = values.reshape(values.shape[0], values.shape[1], 2, PIECE).permute(0, 1, 3, 2).split()
    return result


@triton.jit
def as_operand(values: tensor) -> tensor:
    """From [threads, lines, PIECE] to [warps, 8 * lines, 4 * PIECE] in quad order, moving nothing.

    Triton would take 4 or 8 values in turn if it saw how they were made, differently in each version.
    """
    WARPS: constexpr = values.shape[0] // 32
    LINES: constexpr = values.shape[1]
    values = opaque(values).reshape(WARPS, 8, 4, LINES, PIECE // 2, 2).permute(0, 3, 1, 4, 2, 5)
    return values.reshape(WARPS, 8 * LINES, 4 * PIECE)
