"""What a model needs once it has gained or lost packed weights."""

import functools
import itertools

from torch import nn

from packweight.models.adapters import support_adapters
from packweight.models.experts import use_packed_experts
from packweight.models.fused import use_fused_step


def equip(model: nn.Module) -> None:
    use_packed_experts(model)
    use_fused_step(model)
    support_adapters(model)
    for module in model.modules():
        if hasattr(type(module), "get_memory_footprint"):
            vars(module)["get_memory_footprint"] = functools.partial(memory_footprint, _same_contents(module))


def memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The bytes that this process holds. transformers and diffusers count a packed or split weight at its full size."""
    tensors = itertools.chain(model.parameters(), model.buffers() if return_buffers else ())
    return sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors)


def _same_contents(model: nn.Module) -> nn.Module:
    """A module that shares the model's tables. Referring to the model itself would keep it in memory after `del`."""
    twin = nn.Module()
    twin._modules, twin._parameters, twin._buffers = model._modules, model._parameters, model._buffers
    return twin
