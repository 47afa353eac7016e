"""The forward passes of layers whose parameters are DTensors.

Each multiplies with its local shares directly, since DTensor's dispatch would cost more than a small layer does.
DTensor only moves activations, and their gradients, between ranks.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from transformers.pytorch_utils import Conv1D

from packweight import upstream
from packweight.models.parameters import standing_in
from packweight.tensor.shares import share_edges


class Style(NamedTuple):
    """What a layer's weight is split by, and whether a rank sees only its share of the layer's input and output."""

    by: str  # a key of _FORWARDS
    shared_input: bool = False
    shared_output: bool = False


def as_dtensor(share: Tensor, mesh: DeviceMesh, dim: int, size: int) -> DTensor:
    """`size` is that of all the shares together along `dim`."""
    shape = torch.Size([*share.shape[:dim], size, *share.shape[dim + 1 :]])
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(share, mesh, [Shard(dim)], run_check=False, shape=shape, stride=stride)


class SplitLayer(nn.Module):
    """Goes in front of a stock layer's class."""

    split_style: Style
    split_mesh: DeviceMesh
    split_sizes: tuple[int, ...]  # of the whole weight, as [..., out, in]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _FORWARDS[self.split_style.by](self, *args, **kwargs)

    def _stock(self, *args: Any, without: str = "", **kwargs: Any) -> Tensor:
        local = {name: upstream.local_tensor(each) for name, each in upstream.parameters_of(self).items()}
        with standing_in(self, local | ({without: None} if without else {})):
            return super().forward(*args, **kwargs)

    def _edges(self, dim: int) -> tuple[int, int]:
        return share_edges(self.split_sizes[dim], self.split_mesh.size())[self.split_mesh.get_local_rank()]

    def _used_by_all(self, x: Tensor) -> Tensor:
        """Every rank has all of x, and will have a term of its gradient."""
        if not x.requires_grad:
            return x
        return DTensor.from_local(x, self.split_mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def _summed(self, term: Tensor) -> Tensor:
        return DTensor.from_local(term, self.split_mesh, [Partial()]).full_tensor()

    def _gathered(self, share: Tensor, size: int) -> Tensor:
        return as_dtensor(share, self.split_mesh, share.dim() - 1, size).full_tensor()


def _by_outputs(layer: SplitLayer, x: Tensor) -> Tensor:
    outputs, inputs = layer.split_sizes
    y = layer._stock(layer._used_by_all(layer._gathered(x, inputs) if layer.split_style.shared_input else x))
    return y if layer.split_style.shared_output else layer._gathered(y, outputs)


def _by_inputs(layer: SplitLayer, x: Tensor) -> Tensor:
    if not layer.split_style.shared_input:
        x = layer._used_by_all(x)[..., slice(*layer._edges(-1))]
    y = layer._summed(layer._stock(x, without="bias"))
    bias = upstream.parameters_of(layer).get("bias")
    return y if bias is None else y + bias.to(y.dtype)


def _by_tokens(layer: SplitLayer, ids: Tensor) -> Tensor:
    start, stop = layer._edges(0)
    own = (ids >= start) & (ids < stop)
    # An id outside the whole table stays outside each share of it, so that every rank refuses it.
    elsewhere = ~own & (ids >= 0) & (ids < layer.split_sizes[0])
    local_ids = torch.where(own, ids - start, ids).masked_fill(elsewhere, 0)
    return layer._summed(layer._stock(local_ids).masked_fill(elsewhere.unsqueeze(-1), 0))


def _by_experts(layer: SplitLayer, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each (token, expert) pair that is this rank's goes through the block as a token with one expert."""
    start, stop = layer._edges(0)
    x, weights = layer._used_by_all(hidden_states), layer._used_by_all(top_k_weights)
    pairs = ((top_k_index >= start) & (top_k_index < stop)).nonzero(as_tuple=True)
    y, weights = x[pairs[0]], weights[pairs].unsqueeze(1)
    # A rank with no pair still takes part in the sums of the backward pass.
    y = layer._stock(y, top_k_index[pairs].unsqueeze(1) - start, weights) if len(y) else y * weights.to(y.dtype)
    terms = y.new_zeros(*top_k_index.shape, y.shape[-1]).index_put_(pairs, y)
    return layer._summed(terms.sum(dim=1))


_FORWARDS: dict[str, Any] = {"outputs": _by_outputs, "inputs": _by_inputs, "tokens": _by_tokens, "experts": _by_experts}


@functools.cache
def _split_class(stock: type) -> type:
    return type(f"Split{stock.__name__}", (SplitLayer, stock), {"__module__": __name__})


def make_split(module: Any, style: Style, mesh: DeviceMesh, sizes: tuple[int, ...]) -> None:
    module.__class__ = _split_class(module.__class__)
    module.split_style, module.split_mesh, module.split_sizes = style, mesh, sizes
    if style.by == "tokens":
        module.padding_idx = None  # it counts rows of the whole table, and concerns only the table's gradient
    start, stop = module._edges(0)
    if isinstance(module, Conv1D):
        module.nf = stop - start
    if style.by == "experts":
        module.num_experts = stop - start
