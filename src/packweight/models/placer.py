"""Puts tensors into a module's parameters and buffers: which stay packed, in what dtype, and which are tied."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.tensor import PackedTensor
from packweight.tensor.packed import DTYPES

# Parameters that are added to activations, not multiplied with them, would be decoded whole at every use.
_ADDED = re.compile("bias|table|modulation|pos_|position")


class Place(NamedTuple):
    """A parameter or a stored buffer, and the tensor that it holds now."""

    owner: nn.Module
    attribute: str
    tensor: Tensor


def find_places(module: nn.Module) -> dict[str, Place]:
    places = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (upstream.parameters_of(owner) | upstream.buffers_of(owner)).items():
            if tensor is not None and attribute not in upstream.unsaved_buffers(owner):
                places[f"{path}.{attribute}".removeprefix(".")] = Place(owner, attribute, tensor)
    return places


def tied_names(module: nn.Module, places: Mapping[str, Place]) -> list[list[str]]:
    """Each group of names that hold one tensor, with the source of the others first."""
    # accelerate's init_empty_weights unties parameters, so transformers' own record of them counts too.
    sources = getattr(module, "all_tied_weights_keys", None) or {}
    groups = defaultdict(list)
    for name in sorted(places, key=sources.__contains__):
        source = sources.get(name, name)
        groups[id(places.get(sources.get(source, source), places[name]).tensor)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def reshaped(tensor: Tensor, place: Place) -> Tensor:
    """Writers drop or add dimensions of size 1, and flatten the kernels of convolutions."""
    shape = place.tensor.shape
    same_sizes = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
    flattened = isinstance(place.owner, upstream.Convolution) and tensor.shape == (*shape[:1], shape[1:].numel())
    return tensor.reshape(shape) if tensor.shape != shape and (same_sizes or flattened) else tensor


def misfit(name: str, tensor: Tensor, place: Place) -> str | None:
    wanted = place.tensor
    if tensor.shape != wanted.shape:
        return f"{name} is {list(tensor.shape)} but should be {list(wanted.shape)}"
    if isinstance(wanted, nn.Parameter) and tensor.is_floating_point() != wanted.is_floating_point():
        return f"{name} is {tensor.dtype} but should be {wanted.dtype}"
    return None


def stays_float32(module: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether the module's own library keeps this tensor in float32 when the model computes in `dtype`."""
    listed = upstream.kept_in_float32(module)
    if not hasattr(module, "base_model_prefix"):  # diffusers
        return any(part in name.split(".") for part in listed)
    # transformers lists the modules that overflow in float16, and those that need more than any 16 bits.
    patterns = [*upstream.strictly_kept_in_float32(module), *(listed if dtype == torch.float16 else ())]
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def is_multiplied(place: Place) -> bool:
    """Whether a packed tensor may stay packed there."""
    is_matrix = isinstance(place.tensor, nn.Parameter) and place.tensor.dim() > 1
    if not is_matrix or "Norm" in type(place.owner).__name__ or _ADDED.search(place.attribute):
        return False
    return place.attribute == "weight" or len(place.tensor) > 1


def value_for(place: Place, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What the place is to hold. It shares no memory with a file, so that overwriting the file changes no model."""
    if isinstance(tensor, PackedTensor) and is_multiplied(place) and dtype in DTYPES:
        packed: Any = tensor.to(device, dtype)
        return nn.Parameter(packed.tiled(), requires_grad=False)  # tiling copies
    dense = tensor.dequantize(torch.float32) if isinstance(tensor, PackedTensor) else tensor.detach()
    dense = dense.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(dense, place.tensor.requires_grad) if isinstance(place.tensor, nn.Parameter) else dense


def assign(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, value)
