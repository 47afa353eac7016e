"""FSDP2 lets a tensor subclass say how its shards are gathered, but not how they are first cut.

It cuts with `torch.chunk` and `new_zeros`, which for a PackedTensor give rows and dense zeros. So the class that
cuts is handed a stand-in, for which they give pieces of bytes.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.integrations.distributed.byte_share import blank_share, split_bytes
from packweight.tensor import PackedTensor


class _Unsharded(PackedTensor):
    """A weight that is about to be cut into ByteShares."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.chunk:
            return _chunk(*args, **(kwargs or {}))
        if func is Tensor.new_zeros:
            weight, shape = args
            return blank_share(weight, shape[0])
        return super().__torch_function__(func, types, args, kwargs)


def _chunk(weight: PackedTensor, chunks: int, dim: int = 0) -> Any:
    if dim != 0:
        raise PackweightError(f"FSDP2 shards a packed weight as Shard(0), not Shard({dim}); leave it to do so")
    return split_bytes(weight, ceil_div(len(weight), chunks))


def _stand_in(param: Any) -> Any:
    local = upstream.local_tensor(param)
    if isinstance(param, DTensor) and isinstance(local, PackedTensor):  # after tensor parallelism
        split: Any = param.detach()
        upstream.set_local_tensor(split, _stand_in(local))
        return split
    if type(param) is PackedTensor:
        return _Unsharded(param.parts, param.shape, param.dtype, transposed=param.transposed)
    return param


def install() -> None:
    sharded = upstream.fsdp_param_class()
    shard = sharded.__init__

    @functools.wraps(shard)
    def shard_bytes(self: Any, param: Any, *args: Any, **options: Any) -> None:
        shard(self, _stand_in(param), *args, **options)

    sharded.__init__ = shard_bytes
