"""HIGGS and EXL2 folders hold nothing packed but the [out, in] matrices of linear layers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packweight.formats.matrix import PackedMatrix
    from packweight.tensor import PackedTensor


def linear_matrix(weight: "PackedTensor") -> "PackedMatrix | None":
    """The one matrix that is the whole of `weight`, if there is one."""
    from packweight.tensor.parts import join_rows

    matrix, *others = join_rows(weight.parts)
    return None if others or weight.transposed or weight.dim() != 2 or matrix.shape != weight.shape else matrix
