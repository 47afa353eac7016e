"""DistributedDataParallel starts by sending rank 0's parameters in one float buffer, which would requantize ours."""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from packweight.tensor import PackedTensor
from packweight.tensor.collectives import broadcast_weight


def _send_packed_weights(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs as DDP takes its module, which is after it knows its process group and before it sends anything."""
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module" and child is not None:
        for key, weight in child.named_parameters():
            if isinstance(weight, PackedTensor) and key not in parent.parameters_to_ignore:
                parent.parameters_to_ignore.add(key)
                broadcast_weight(weight, parent.process_group, 0)


def install() -> None:
    register_module_module_registration_hook(_send_packed_weights)
