"""What a model needs once it has gained or lost packed weights."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import nn

from packweight.errors import PackweightError
from packweight.models.adapters import support_adapters
from packweight.models.experts import use_packed_experts
from packweight.models.fused import use_fused_step
from packweight.models.stand_ins import StandIn, install
from packweight.tensor import PackedTensor


def equip(model: nn.Module) -> None:
    use_packed_experts(model)
    use_fused_step(model)
    support_adapters(model)
    for module in model.modules():
        if hasattr(type(module), "get_memory_footprint"):
            install(module, PackedFootprint)
        # A peft model's own method saves the adapters alone.
        if hasattr(type(module), "save_pretrained") and not type(module).__module__.startswith("peft."):
            if _any_packed(module.parameters()):
                install(module, GuardedSave)
            elif isinstance(vars(module).get("save_pretrained"), GuardedSave):
                del vars(module)["save_pretrained"]


class GuardedSave(StandIn):
    """Stands in for `save_pretrained`, which would write the config before it met a packed weight and failed."""

    name = "save_pretrained"

    def __call__(self, *args: Any, **options: Any) -> Any:
        model = self.module
        in_diffusers = hasattr(model, "save_config")
        only_adapters = not in_diffusers and getattr(model, "_hf_peft_config_loaded", False)
        pickles = in_diffusers and options.get("safe_serialization") is False
        if only_adapters or pickles or not _any_packed((options.get("state_dict") or model.state_dict()).values()):
            return self.__wrapped__(*args, **options)
        raise PackweightError(
            "save_pretrained cannot write packed weights; save the model with packweight.save, or call "
            "packweight.dequantize_model first"
        )


def _any_packed(tensors: Iterable[Any]) -> bool:
    return any(isinstance(tensor, PackedTensor) for tensor in tensors)


def memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The bytes that this process holds. transformers and diffusers count a packed or split weight at its full size."""
    tensors = itertools.chain(model.parameters(), model.buffers() if return_buffers else ())
    return sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors)


class PackedFootprint(StandIn):
    name = "get_memory_footprint"

    def __call__(self, return_buffers: bool = True) -> int:
        return memory_footprint(self.module, return_buffers)
