"""What peft's layers do differently around a packed weight. Around a dense one, each method here defers to peft's."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import save_and_load
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from packweight.errors import PackweightError
from packweight.models.parameters import standing_in
from packweight.tensor import PackedTensor, writes
from packweight.tensor.low_rank import LowRankSum, Update, expert_update

Method = Callable[..., Any]


@functools.cache
def extend(layer_class: Any) -> None:
    if issubclass(layer_class, BaseTunerLayer):
        _wrap(layer_class, "merge", _merge)
        _wrap(layer_class, "unmerge", _unmerge)
        _extend_saving()
    if issubclass(layer_class, ParamWrapper):
        _wrap(layer_class, "_activate_lora", _activate_lora)
    if issubclass(layer_class, TrainableTokensLayer):
        _wrap(layer_class, "update_layer", _add_trainable_rows)
    if issubclass(layer_class, ModulesToSaveWrapper):
        _wrap(layer_class, "update", _add_trainable_copy)


def _wrap(owner: Any, name: str, replacement: Method) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: replacement(stock, *args, **kwargs)))


def _target(layer: Any) -> tuple[nn.Module, str, Any]:
    """The module that an adapter layer wraps, the name of the adapted parameter, and its value."""
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    return base, name, getattr(base, name, None)


def _activate_lora(stock: Method, layer: Any, active_adapters: list[str]) -> contextlib.AbstractContextManager[None]:
    """peft would add each adapter's dense update to the whole stack, at every forward pass."""
    base, name, weight = _target(layer)
    adapters = [adapter for adapter in active_adapters if adapter in layer.lora_A]
    if not adapters or not isinstance(weight, PackedTensor):
        return stock(layer, active_adapters)
    updates = []
    for adapter in adapters:
        a, b, scale = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.scaling[adapter]
        updates.append(Update(b, a, scale) if weight.dim() == 2 else expert_update(layer, a, b, scale))
    return standing_in(base, {name: LowRankSum(weight, updates)})


class _BeforeMerge(NamedTuple):
    weight: Tensor
    # Tied layers merge into one parameter in turn. Counting its merges tells which of them holds the oldest bytes.
    merges: int


def _merge(stock: Method, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Let peft merge into a dense copy, and pack that. The layer keeps the old bytes, for unmerging."""
    base, name, weight = _target(layer)
    if not isinstance(weight, PackedTensor):
        stock(layer, *args, **kwargs)
        return
    already_merged = list(layer.merged_adapters)
    biases = [(bias, bias.detach().clone()) for bias in [getattr(base, "bias", None)] if bias is not None]
    dense = nn.Parameter(weight.dequantize(torch.float32), requires_grad=False)
    try:
        with standing_in(base, {name: dense}), torch.no_grad():
            stock(layer, *args, **kwargs)
        if layer.merged_adapters == already_merged:
            return
        merged = _pack_merged(dense.data, weight)
    except BaseException:
        layer.merged_adapters[:] = already_merged
        for bias, value in biases:
            bias.data.copy_(value)
        raise
    merges = getattr(weight, "_merges", 0)
    vars(layer).setdefault("_before_merge", _BeforeMerge(weight.with_parts(weight.parts), merges))
    weight.data = merged
    vars(weight)["_merges"] = merges + 1


def _pack_merged(dense: Tensor, weight: PackedTensor) -> Tensor:
    try:
        return writes.update(weight.with_parts(weight.parts), dense)
    except PackweightError as error:
        raise PackweightError(
            f"cannot merge an adapter into a {weight.format} weight: {error}. "
            "Keep the adapter unmerged, or call pw.dequantize_model(model) before merging"
        ) from error


def _unmerge(stock: Method, layer: Any) -> None:
    """Subtracting the update would round a second time, so the old bytes are put back."""
    base, name, weight = _target(layer)
    before = vars(layer).pop("_before_merge", None)
    if before is None or not isinstance(weight, PackedTensor):
        stock(layer)
        return
    with standing_in(base, {name: nn.Parameter(weight.dequantize(), requires_grad=False)}), torch.no_grad():
        stock(layer)  # for its records and the bias
    if before.merges < getattr(weight, "_merges", math.inf):
        weight.data = before.weight.to(weight.device, weight.dtype)
        vars(weight)["_merges"] = before.merges


def _add_trainable_copy(stock: Method, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """`modules_to_save` are trained in full, so the adapter's copy of each is dense."""
    stock(wrapper, adapter_name, *args, **kwargs)
    for module in wrapper.modules_to_save[adapter_name].modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, PackedTensor):
                setattr(
                    module, name, nn.Parameter(weight.dequantize().contiguous(), adapter_name == wrapper.active_adapter)
                )


def _add_trainable_rows(stock: Method, layer: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Rows that are cut from a packed table are packed themselves, and would never train."""
    stock(layer, adapter_name, *args, **kwargs)
    rows = layer.trainable_tokens_delta.get(adapter_name)
    if isinstance(rows, PackedTensor):
        layer.trainable_tokens_delta[adapter_name] = nn.Parameter(rows.dequantize())
        layer.trainable_tokens_original[adapter_name] = rows.dequantize()


@functools.cache
def _extend_saving() -> None:
    _wrap(save_and_load, "get_embedding_layer_name", _embedding_to_save)
    _wrap(save_and_load, "check_file_exists_on_hf_hub", _exists_on_hub)


def _embedding_to_save(stock: Method, model: nn.Module, layer: Any, *args: Any, **kwargs: Any) -> str | None:
    """With an adapter on the embedding or the head, peft saves their base weights too. Packed ones never train."""
    packed = isinstance(getattr(layer, "weight", None), PackedTensor)
    return None if packed else stock(model, layer, *args, **kwargs)


def _exists_on_hub(stock: Method, source: str, *args: Any, **kwargs: Any) -> bool | None:
    """peft takes a base model that is no folder for a Hub id, and would send a GGUF file's name there."""
    return False if Path(source).is_file() else stock(source, *args, **kwargs)
