"""PackedTensor and the operations that it supports.

It serves every format, and is the only public Tensor subclass. Private ones exist where another library demands
a tensor that a PackedTensor cannot be:

- `LowRankSum`: peft adds an adapter to a whole stack of experts at every step. The sum needs gradients, and would
  otherwise be a dense copy of the stack.
- `ReadOnlyView`: torch promises that `weight[:, 0]` is a view. A plain dense copy would lose writes without a word.
"""

from packweight.tensor import collectives, copies, rows, shares  # noqa: F401  (each enters its operations in the table)
from packweight.tensor.packed import PackedTensor
from packweight.tensor.products import grouped_linear
from packweight.tensor.writes import quantize

__all__ = ["PackedTensor", "grouped_linear", "quantize"]
