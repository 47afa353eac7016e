"""How a weight is held once an adapter is merged into it.

A trained update is mostly smaller than the step between two 4-bit values, so the weight's own format would round it
away. The merged weight takes the smallest of a few wider formats that keeps the update.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.registry import FORMATS
from packweight.tensor import PackedTensor, quantize

# The error of rounding, as a share of the update.
_LARGEST_LOSS = 0.05


def holding(merged: Tensor, weight: PackedTensor) -> PackedTensor:
    """`merged` is the float32 sum of `weight` and an update."""
    if not merged.isfinite().all():
        raise PackweightError("the adapter holds NaN or infinity, so it cannot be merged")
    stored, before = (each.mT if weight.transposed else each for each in (merged, weight.dequantize(torch.float32)))
    changes = (stored - before).norm(dim=-1)
    if not changes.any():
        return weight
    for format in _formats(weight, stored):
        packed = quantize(stored, format)
        errors = (packed.dequantize(torch.float32) - stored).norm(dim=-1)
        if FORMATS[format].lossless:  # a few trained tokens are no reason to hold all the others in float32
            errors = errors[changes > 0]
        if errors.norm() <= _LARGEST_LOSS * changes.norm():
            break
    return PackedTensor(packed.parts, weight.shape, weight.dtype, transposed=weight.transposed)


def _formats(weight: PackedTensor, stored: Tensor) -> Iterator[str]:
    """Each fits where the weight's own is saved. A model that computes in 16 bits could not use more."""
    own = [FORMATS[part.layout.format] for part in weight.parts]
    columns = stored.shape[-1] if stored.dim() <= 3 else stored[0].numel()
    if all(format.in_gguf and not format.lossless for format in own) and FORMATS["q8_0"].fits(columns):
        yield "q8_0"
    fits_half = weight.format != "f32" and stored.abs().max() <= torch.finfo(torch.float16).max
    if fits_half:
        yield "f16"
    if not fits_half or weight.dtype.itemsize > 2:
        yield "f32"
