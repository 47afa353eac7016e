"""Scales that lie in a tensor of their own, one for each block of rows and columns."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from packweight.checkpoints.folder.files import StoredTensor
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div

if TYPE_CHECKING:
    from torch import Tensor

Block = tuple[int, int]  # rows and columns, with 0 for all of them
WHOLE: Block = (0, 0)
ROW: Block = (1, 0)

FLOATS = ("f32", "f16", "bf16")
EXPONENTS = ("u8", "f8_e8m0")  # a byte e stands for 2^(e - 127)
# These are for runtimes that round activations and the KV cache too.
OF_ACTIVATIONS = re.compile(
    r".*(\.|_proj_)((input|output)_(scale(_ub)?|global_scale|zero_point)|activation_scale)"
    r"|.*\.([qkv]|kv|prob)_(scale|zero_point)|.*\.[kv]_proj\.[kv]_bias"
)


def matrix_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) not in (2, 3) or min(shape) <= 0:
        raise PackweightError(f"its shape {list(shape)} is not that of a matrix; the checkpoint is damaged")
    return tuple(shape)


def grid(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of a weight's scales."""
    return (*shape[:-2], *(ceil_div(size, side or size) for size, side in zip(shape[-2:], block, strict=True)))


def find_block(shape: Sequence[int], scales: Sequence[int], blocks: Iterable[Block]) -> Block:
    """The one of the config's `blocks` that gives such scales. Dividing the shapes would go wrong at partial blocks."""

    def fits(block: Block) -> bool:
        expected = grid(shape, block)
        # Trailing dimensions of 1 may be left out, and all experts may share one scale.
        padded = (*scales, *(1,) * (len(expected) - len(scales)))
        return padded == expected or math.prod(scales) == math.prod(expected[-2:]) == 1

    rows, columns = shape[-2:]
    allowed = {(min(block[0] or rows, rows), min(block[1] or columns, columns)) for block in blocks}
    found = [block for block in allowed if fits(block)]
    if len(found) > 1:
        raise PackweightError(f"its scales fit several of the config's blocks, {sorted(found)}, which is not supported")
    if not found:
        expected = " or ".join(sorted(str(list(grid(shape, block))) for block in allowed))
        raise PackweightError(
            f"its scales should have shape {expected} for a weight of shape {list(shape)}, not {list(scales)}; "
            "the checkpoint is damaged, or its config is another's"
        )
    return found[0]


def read_scales(field: StoredTensor) -> "Tensor":
    """Finite floats."""
    import torch

    scales = field.read()
    if field.dtype in EXPONENTS:
        scales = scales.view(torch.float8_e8m0fnu).float()
    if not scales.isfinite().all():
        raise PackweightError(f"{field.key!r} holds NaN or infinity; the checkpoint is damaged")
    return scales


def as_grid(values: "Tensor", shape: Sequence[int], block: Block) -> "Tensor":
    """Values whose shape `find_block` has accepted."""
    expected = grid(shape, block)
    return values.reshape(()).expand(expected) if values.numel() == 1 else values.reshape(expected)
