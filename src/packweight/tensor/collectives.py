"""Sending packed weights between ranks. They go as objects, since a receiver cannot know their layouts or sizes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.tensor.copies import alias
from packweight.tensor.packed import PackedTensor
from packweight.tensor.table import operator

# These operators are named, not imported: some exist only once torch.distributed is in use.
operator("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")(alias)


def _receive(weight: Tensor, sent: Any) -> None:
    if not isinstance(weight, PackedTensor) or not isinstance(sent, PackedTensor):
        raise PackweightError("a weight that is packed on one rank is dense on another; build the same model on all")
    weight.copy_(sent)


def broadcast_weight(weight: Tensor, group: Any, root: int) -> None:
    box = [weight.cpu() if group.rank() == root else None]
    dist.broadcast_object_list(box, group=group, group_src=root, device=weight.device)
    if group.rank() != root:
        _receive(weight, box[0])


def _finished(group: Any, weight: Tensor) -> Any:
    """The handle that a collective operator has to return."""
    return group.allreduce([torch.zeros(1, device=weight.device)]).boxed()


@operator("c10d::broadcast_")
def broadcast(weights: Sequence[Tensor], boxed_group: Any, root: int, *options: Any) -> Any:
    group = dist.ProcessGroup.unbox(boxed_group)
    for weight in weights:
        broadcast_weight(weight, group, root)
    return weights, _finished(group, weights[0])


@operator("c10d::scatter_")
def scatter(outputs: Sequence[Tensor], inputs: Any, boxed_group: Any, root: int, *options: Any) -> Any:
    group, box = dist.ProcessGroup.unbox(boxed_group), [None]
    shares = [share.cpu() for share in inputs[0]] if group.rank() == root else None
    if shares and not all(isinstance(share, PackedTensor) for share in shares):
        shares = [None] * len(shares)  # so that every rank refuses
    dist.scatter_object_list(box, shares, group=group, group_src=root)
    if box[0] is None:
        raise PackweightError("some rank would get nothing of a packed weight; split it among fewer ranks")
    _receive(outputs[0], box[0])
    return outputs, _finished(group, outputs[0])


@operator("_c10d_functional::all_gather_into_tensor")
def all_gather(weight: PackedTensor, ranks: int, group: Any) -> Tensor:
    shares: list[Any] = [None] * ranks
    group = upstream.process_group(group) if isinstance(group, str) else group
    dist.all_gather_object(shares, weight.cpu(), group=group)
    return torch.cat(shares).to(weight.device)
