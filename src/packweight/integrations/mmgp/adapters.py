"""mmgp adds a LoRA's product to a Linear's output, which suits a packed weight. Other adapters write to the weight."""

import functools
from typing import Any

from torch import nn

from packweight import upstream
from packweight.errors import PackweightError
from packweight.tensor.packed import is_packed


def refuse_writes(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if is_packed(getattr(layer, "weight", None)):
            layer.register_forward_pre_hook(functools.partial(_check_adapters, name))


def _check_adapters(name: str, layer: nn.Module, inputs: Any) -> None:
    is_linear = isinstance(layer, nn.Linear)
    for down, up, _, dora_scale, *_ in upstream.active_mmgp_adapters(layer):
        writes = dora_scale is not None if is_linear else down is not None or up is not None
        if writes and is_packed(layer.weight):
            raise PackweightError(
                f"mmgp applies {'DoRA' if is_linear else 'this adapter'} by writing to the weight of {name!r}, which "
                "is packed; call packweight.dequantize_model on that layer before offloading the model"
            )
