"""peft's LoRA layers, and their factors in the form of `LowRankUpdate`."""

import re
from collections import Counter
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packweight.errors import PackweightError
from packweight.models.lora.changes import LowRankUpdate, owner_of

NAME = "default"
_WRAPPING = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")


def import_peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise PackweightError("an adapter needs peft: pip install peft") from error
    return peft


def unwrapped(name: str) -> str:
    """The name that a module or parameter had before peft wrapped it."""
    return _WRAPPING.sub("", name)


def is_layer(module: nn.Module | None) -> bool:
    """Whether peft adapts it as a module. Of any other it adapts the parameters."""
    return isinstance(module, nn.Linear | nn.Embedding | Conv1D)


def _wraps_whole(module: nn.Module) -> bool:
    """Llama 4's router is an nn.Linear that also chooses the experts, so only its weight can be adapted."""
    return is_layer(module) and type(module).__name__ != "Llama4Router"


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """By the name of the parameter that each adapts."""
    kind = import_peft().tuners.lora.LoraLayer
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, kind))
    return {f"{unwrapped(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer for name, layer in layers}


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """`b` and `a` of a layer's LowRankUpdate, as views of its parameters."""
    if NAME in layer.lora_embedding_A:
        return layer.lora_embedding_A[NAME].data.T, layer.lora_embedding_B[NAME].data.T
    b, a = layer.lora_B[NAME].weight.data, layer.lora_A[NAME].weight.data
    if hasattr(layer, "parameter_name") and layer.get_param().dim() == 3:
        # All experts share one pair of matrices: a's rows go by expert, and b's columns by rank.
        rank = layer.r[NAME]
        return b.unflatten(1, (rank, -1)).permute(2, 0, 1), a.unflatten(0, (-1, rank))
    return b, a


def add_layers(model: Any, updates: Mapping[str, LowRankUpdate]) -> None:
    """Has peft wrap the parameters that `updates` names, and fills in the factors."""
    peft = import_peft()
    targets = {
        name.removesuffix(".weight") if _wraps_whole(owner_of(model, name)) else name: update
        for name, update in updates.items()
    }
    sizes = {name: (each.rank, each.rank * each.scale) for name, each in targets.items()}
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        rank_pattern={re.escape(name): own for name, (own, _) in sizes.items() if own != rank},
        alpha_pattern={re.escape(name): own for name, (_, own) in sizes.items() if own != alpha},
        target_modules=[name for name in targets if name not in updates],
        target_parameters=[name for name in targets if name in updates] or None,
        fan_in_fan_out=any(isinstance(owner_of(model, name), Conv1D) for name in updates),
        inference_mode=True,
    )
    peft.PeftModel(model, config)
    layers = lora_layers(model)
    with torch.no_grad():
        for name, update in updates.items():
            b, a = factors(layers[name])
            b.copy_(update.b)
            a.copy_(update.a)
