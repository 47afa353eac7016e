"""What a model needs in order to run, once it has gained or lost packed weights."""

import itertools

from torch import nn

from packweight import upstream
from packweight.models.experts import use_packed_experts
from packweight.models.fused import use_fused_step


def equip(model: nn.Module) -> None:
    use_packed_experts(model)
    use_fused_step(model)


def memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The bytes that this process holds. transformers and diffusers count a packed or split weight at its full size."""
    tensors = itertools.chain(model.parameters(), model.buffers() if return_buffers else ())
    return sum(upstream.local_tensor(tensor).nbytes for tensor in tensors)
