"""What FSDP2 and DistributedDataParallel have to be told about packed weights.

DTensor needs nothing from here: it cuts and sends tensors with ordinary operations, which `packweight.tensor` serves.
"""

import functools

import torch.distributed as dist


@functools.cache
def install() -> None:
    """Lets `fully_shard` and DistributedDataParallel take modules with packed weights. Other modules see no change."""
    if dist.is_available():
        from packweight.integrations.distributed import ddp, fsdp

        ddp.install()
        fsdp.install()
