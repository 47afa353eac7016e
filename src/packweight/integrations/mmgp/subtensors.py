"""The two methods by which mmgp measures a quantized weight, finds its ties and moves its bytes to pinned memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.tensor import PackedTensor
from packweight.tensor.parts import flatten, unflatten


def install() -> None:
    for method in (get_quantized_subtensors, set_quantized_subtensors):
        setattr(PackedTensor, method.__name__, method)


def get_quantized_subtensors(weight: PackedTensor) -> dict[str, Tensor]:
    """Rows come first: mmgp takes weights for tied by the first address, and different weights may share a table.

    Tables are given as bytes, since mmgp lays sub-tensors end to end without aligning them.
    """
    return {f"bytes_{index}": data.view(torch.uint8) for index, data in enumerate(flatten(weight.parts)[0])}


def set_quantized_subtensors(
    weight: PackedTensor, subtensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
) -> None:
    """Holds the same bytes in other memory of the same device."""
    old, new = get_quantized_subtensors(weight), dict(subtensors)
    if _described(new) != _described(old):
        raise PackweightError(f"the sub-tensors of {weight} are {_described(old)}, not {_described(new)}")
    held, layouts = flatten(weight.parts)
    data = [_viewed(new[name], tensor.dtype) for name, tensor in zip(old, held, strict=True)]
    weight._contents.hold(unflatten(data, layouts), weight._contents.shape, weight.transposed)


def _described(subtensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (list(data.shape), data.dtype, data.device) for name, data in subtensors.items()}


def _viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)
