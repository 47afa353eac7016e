"""vLLM's fused experts on packed stacks.

vLLM sums the ranks' results, whether it splits each expert or their list. Here a rank always holds whole experts,
which suits every format.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from packweight.errors import PackweightError
from packweight.integrations.vllm.linear import held
from packweight.tensor import grouped_linear
from packweight.tensor.shares import share_edges, share_of

STACKS = ("gate_up_proj", "down_proj")


class PackedExpertsMethod(FusedMoEMethodBase):
    def create_weights(self, layer: Any, params_dtype: torch.dtype, **sizes: Any) -> None:
        parallel = self.moe.moe_parallel_config
        if parallel.dp_size > 1 or parallel.pcp_size > 1:
            raise PackweightError("packweight does not run experts in vLLM with data or context parallelism")
        if layer.activation.value != "silu":
            raise PackweightError(f"packweight does not run experts with {layer.activation.value} in vLLM")
        self.rank, self.ranks = (
            (parallel.ep_rank, parallel.ep_size) if parallel.use_ep else (parallel.tp_rank, parallel.tp_size)
        )
        self.start, self.stop = share_edges(layer.global_num_experts, self.ranks)[self.rank]
        for name in STACKS:
            setattr(layer, name, nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False))

    def load(self, layer: Any, name: str, stack: Tensor) -> None:
        share = held(share_of(stack, 0, self.rank, self.ranks), getattr(layer, name))
        setattr(layer, name, nn.Parameter(share, requires_grad=False))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It would describe the weights to vLLM's own kernels."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        """vLLM runs the shared experts itself."""
        tokens, slots = ((topk_ids >= self.start) & (topk_ids < self.stop)).nonzero(as_tuple=True)
        if not len(tokens):
            return torch.zeros_like(x)
        ids, order = (topk_ids[tokens, slots] - self.start).sort(stable=True)
        tokens, slots, m_sizes = tokens[order], slots[order], ids.bincount(minlength=self.stop - self.start)
        gate, up = grouped_linear(x[tokens], layer.gate_up_proj, m_sizes).chunk(2, dim=-1)
        # Unlike index_add_, unsorting and summing is deterministic.
        terms = x.new_zeros(*topk_ids.shape, x.shape[-1])
        terms[tokens, slots] = grouped_linear(F.silu(gate) * up, layer.down_proj, m_sizes)
        return (terms * topk_weights.unsqueeze(-1)).sum(dim=1).to(x.dtype)
