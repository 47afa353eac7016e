"""vLLM's linear layers, embeddings and heads with packed weights. Each rank keeps only its share."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from packweight.errors import PackweightError
from packweight.models.parameters import pack_floats
from packweight.tensor import PackedTensor
from packweight.tensor.shares import share_edges, share_obstacle, share_of


def held(share: Tensor, like: Tensor) -> Tensor:
    """With the device and dtype of `like`, and apart from the file and from the other ranks' shares."""
    if isinstance(share, PackedTensor):
        moved: Any = share.to(like.device, like.dtype)
        return moved.tiled()  # tiling copies
    return share.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format)


class PackedLinearMethod(LinearMethodBase):
    """While the model loads, `weight` is an empty parameter that collects the layer's projections."""

    # Where a layer that vLLM splits by inputs is split by outputs instead: the outputs before and after this rank's.
    margins: tuple[int, int] | None = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        layer.weight = nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
        shares = [None] * len(output_partition_sizes)
        vars(layer.weight).update(shares=shares, weight_loader=functools.partial(self._load, layer))

    def _load(self, layer: Any, parameter: Any, weight: Tensor, shard: int | str | None = None) -> None:
        if shard is not None or len(parameter.shares) == 1:
            projections = {"qkv".index(shard) if isinstance(shard, str) else shard or 0: weight}
        else:  # stored as one matrix
            projections = dict(enumerate(weight.split(_stored_rows(layer))))
        for index, projection in projections.items():
            shape = [_stored_rows(layer)[index], layer.input_size]
            if list(projection.shape) != shape:
                raise PackweightError(f"vLLM wants {shape} for {layer.prefix}, not {list(projection.shape)}")
            parameter.shares[index] = held(self._share(layer, projection, index), parameter)

    def _share(self, layer: Any, weight: Tensor, index: int) -> Tensor:
        if layer.tp_size == 1:
            return weight
        if isinstance(layer, VocabParallelEmbedding):
            return weight[layer.shard_indices.org_vocab_start_index : layer.shard_indices.org_vocab_end_index]
        if not isinstance(layer, RowParallelLinear):
            rows = layer.output_partition_sizes[index]
            # With fewer key heads than ranks, neighbours hold the same one. A replicated layer is one such share.
            start = layer.tp_rank * (len(weight) // rows) // layer.tp_size * rows
            return weight[start : start + rows]
        # A share of EXL2's inputs takes well over its share of the bytes.
        is_ordered = isinstance(weight, PackedTensor) and any(part.layout.ordered for part in weight.parts)
        if not is_ordered and not share_obstacle(weight, 1, share_edges(layer.input_size, layer.tp_size)):
            return share_of(weight, 1, layer.tp_rank, layer.tp_size)
        start, stop = share_edges(len(weight), layer.tp_size)[layer.tp_rank]
        self.margins = start, len(weight) - stop
        return weight[start:stop]

    def process_weights_after_loading(self, layer: Any) -> None:
        shares = vars(layer.weight).get("shares")
        if shares is None:  # tied to an embedding that vLLM keeps dense
            return
        if any(share is None for share in shares):
            raise PackweightError(f"the checkpoint lacks a weight of {layer.prefix}")
        if len(shares) > 1:
            shares[:] = [_joined(shares)]  # in place, since vLLM may keep the empty parameter
        layer.weight = nn.Parameter(shares[0], requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.margins:  # vLLM sums the ranks' results, which puts the outputs together
            y = F.pad(F.linear(tensor_model_parallel_all_gather(x), layer.weight), self.margins)
        elif padding := sum(layer.output_partition_sizes) - layer.weight.shape[0]:  # of the vocabulary
            y = F.pad(F.linear(x, layer.weight), (0, padding))
        else:
            return F.linear(x, layer.weight, bias)
        return y if bias is None else y + bias

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return F.embedding(ids, layer.weight)


def _stored_rows(layer: Any) -> list[int]:
    """Of each projection, before it is split or padded."""
    if isinstance(layer, VocabParallelEmbedding):
        return [layer.org_vocab_size]
    if isinstance(layer, QKVParallelLinear):
        keys = layer.total_num_kv_heads
        return [layer.total_num_heads * layer.head_size, keys * layer.head_size, keys * layer.v_head_size]
    return getattr(layer, "output_sizes", [layer.output_size])


def _joined(shares: list[Tensor]) -> Tensor:
    """One weight, whatever the formats. A dense share among packed ones is wrapped, not rounded."""
    if any(isinstance(share, PackedTensor) for share in shares):
        shares = [each if isinstance(each, PackedTensor) else held(pack_floats(each.cpu()), each) for each in shares]
    return torch.cat(shares)
