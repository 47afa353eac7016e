"""A tower's tensors from those of its file, and the reverse."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.vision.headers import joined
from packweight.architectures.vision.record import Tower, file_names
from packweight.errors import PackweightError
from packweight.models.assemble import some_of
from packweight.tensor import PackedTensor


def read_tensors(header: Header, tower: Tower, config: Any, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Of the model's `names`, those that belong to the tower."""
    table = tower.names(config)
    for name in names:
        if stored := file_names(table, name):
            transforms = tower.transforms_of(name)
            tensor = joined([unpacked(header.read(each)) if transforms else header.read(each) for each in stored])
            for transform in transforms:
                tensor = transform.read(tensor, config)
            yield name, tensor


def export_tensors(tower: Tower, config: Any, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """(GGUF name, tensor in the file's form) for those of the model's tensors that belong to the tower."""
    table = tower.names(config)
    for name, tensor in state.items():
        if stored := file_names(table, name):
            tensor = tensor.detach()
            for transform in reversed(tower.transforms_of(name)):
                tensor = transform.write(unpacked(tensor), config)
            pieces = tensor.chunk(len(stored)) if len(stored) > 1 else [tensor if tensor.dim() else tensor[None]]
            yield from zip(stored, pieces, strict=True)


def check_shapes(header: Header, tower: Tower, config: Any, state: Mapping[str, Tensor]) -> None:
    """That the file has the tensors of the model, whose `state` needs no values, and no others."""
    wanted = {name: tuple(tensor.shape) for name, tensor in export_tensors(tower, config, state)}
    missing, unexpected = sorted(wanted.keys() - header.shapes.keys()), sorted(header.shapes.keys() - wanted.keys())
    if missing or unexpected:
        raise PackweightError(
            f"its tensors do not make the tower of a {tower.model_type} model. Missing: {some_of(missing)}. "
            f"Unexpected: {some_of(unexpected)}"
        )
    for name, shape in wanted.items():
        if header.shapes[name] != shape:
            raise PackweightError(f"{name} is {list(header.shapes[name])} but should be {list(shape)}")


def unpacked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, PackedTensor):
        return tensor
    return torch.empty(tensor.shape, device="meta") if tensor.is_meta else tensor.dequantize(torch.float32)
