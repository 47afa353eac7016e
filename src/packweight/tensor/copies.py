"""Aliases, copies, casts and moves: what modules and offloading libraries do to any parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.matrix import map_bytes
from packweight.formats.planar import FLOAT_TYPES
from packweight.tensor.packed import DTYPES, PackedTensor, decode
from packweight.tensor.parts import arrange, flatten
from packweight.tensor.table import function, operator

aten = torch.ops.aten

operator(aten.dequantize.self)(decode)


def _with_bytes(weight: PackedTensor, change: Callable[[Tensor], Tensor]) -> PackedTensor:
    return weight.with_parts([map_bytes(part, change) for part in weight.parts])


@operator(aten.detach.default, aten.alias.default)
def alias(weight: PackedTensor) -> PackedTensor:
    result = weight.with_parts(weight.parts)
    result._contents = weight._contents
    result._is_cut = weight._is_cut and not weight._is_param
    return result


@operator(aten.as_strided.default)
def as_strided(weight: PackedTensor, shape: list[int], strides: list[int], offset: int | None = None) -> Any:
    same = (tuple(shape), tuple(strides), offset or 0) == (weight.shape, weight.stride(), 0)
    return alias(weight) if same else NotImplemented


@operator(aten.clone.default)
def clone(weight: PackedTensor, memory_format: Any = None) -> PackedTensor:
    return _with_bytes(weight, Tensor.clone)


@operator(upstream.TO_COPY)
def to(
    weight: PackedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **memory_options: Any,
) -> Any:
    """A cast changes only the label. A move tiles as well, since it copies every byte anyway."""
    if dtype is not None and dtype not in DTYPES:
        return NotImplemented
    parts = list(weight.parts)
    if device is not None and device != weight.device:
        if weight.is_meta:
            raise PackweightError(f"a packed weight on the meta device has no values to move to {device}")
        if device.type == "cpu":  # the host may not read bytes that are still arriving
            parts = [arrange(part, True) for part in parts]
        parts = [arrange(map_bytes(part, lambda x: x.to(device, non_blocking=non_blocking)), True) for part in parts]
    return weight.with_parts(parts, dtype)


@operator(aten.empty_like.default)
def empty_like(weight: PackedTensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Tensor:
    """Packed, so that `to_empty` followed by `load_state_dict` never holds a dense weight."""
    if dtype is not None and dtype not in DTYPES:
        return torch.empty(weight.shape, dtype=dtype, device=device or weight.device)
    return to(_with_bytes(weight, lambda data: torch.zeros_like(data, device=device)), dtype)


def _without_decoding(factory: Any) -> Callable[..., Tensor]:
    def create(weight: PackedTensor, *args: Any, **options: Any) -> Tensor:
        return factory(torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape), *args, **options)

    return create


for _name in ("zeros_like", "ones_like", "full_like", "rand_like", "randn_like"):
    operator(getattr(aten, _name).default)(_without_decoding(getattr(aten, _name).default))
for _name in ("new", "new_tensor", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"):
    function(getattr(Tensor, _name))(_without_decoding(getattr(Tensor, _name)))


@operator(upstream.PIN_MEMORY)
def pin_memory(weight: PackedTensor, device: Any = None) -> PackedTensor:
    return _with_bytes(weight, Tensor.pin_memory)


@operator(aten.is_pinned.default)
def is_pinned(weight: PackedTensor, device: Any = None) -> bool:
    return all(data.is_pinned() for data in flatten(weight.parts)[0])


@function(Tensor.record_stream)
def record_stream(weight: PackedTensor, stream: Any) -> None:
    for data in flatten(weight.parts)[0]:
        data.record_stream(stream)


@function(Tensor.share_memory_)
def share_memory(weight: PackedTensor) -> PackedTensor:
    for data in flatten(weight.parts)[0]:
        data.share_memory_()
    return weight


@function(Tensor.is_shared)
def is_shared(weight: PackedTensor) -> bool:
    return all(data.is_shared() for data in flatten(weight.parts)[0])


@function(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def stay_frozen(weight: PackedTensor, requires_grad: bool = True) -> PackedTensor:
    """nn.Parameter and transformers ask for a gradient by default, so the request cannot be an error.

    A parameter that holds plain floats is no quantized weight to its user, so it turns into a dense one that trains.
    """
    if requires_grad and weight._is_param and type(weight) is PackedTensor and weight.format in FLOAT_TYPES:
        torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.dequantize().contiguous()))
    return weight


@function(Tensor.tolist)
def tolist(weight: PackedTensor) -> list[Any]:
    return weight.dequantize().tolist()


@function(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.storage)
def refuse_to_share(weight: PackedTensor, *args: Any, **options: Any) -> None:
    """`storage` is where safetensors ends up."""
    raise PackweightError(
        f"a {weight.format} weight has no dense memory to share or to write out; call `dequantize()` first, "
        "or save the model with packweight.save"
    )
