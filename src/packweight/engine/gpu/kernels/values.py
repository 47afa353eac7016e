"""Loading and storing floats of any dtype."""

import triton
import triton.language as tl
from triton.language import tensor

from packweight.kernels.triton.instructions import narrowed


@triton.jit
def load(pointer: tensor, present: tensor) -> tensor:
    return tl.load(pointer, present, other=0.0).to(tl.float32)


@triton.jit
def load_column(row: tensor, order: tensor, column: tensor, present: tensor) -> tensor:
    """From the outputs of a projection whose order has not been applied."""
    if order is not None:
        column = tl.load(order + column, present, other=0)
    return load(row + column, present)


@triton.jit
def store(pointer: tensor, values: tensor, present: tensor) -> None:
    tl.store(pointer, narrowed(values, pointer.dtype.element_ty), present)
