"""PackedTensor and the operations that it supports."""

from packweight.tensor import collectives, manners, rows, shares  # noqa: F401  (each enters its operations in the table)
from packweight.tensor.packed import PackedTensor
from packweight.tensor.products import grouped_linear
from packweight.tensor.writes import quantize

__all__ = ["PackedTensor", "grouped_linear", "quantize"]
