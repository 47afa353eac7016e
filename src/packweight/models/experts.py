"""The forward pass of transformers' mixture-of-experts blocks, on packed stacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.tensor import PackedTensor, grouped_linear
from packweight.tensor.low_rank import dense_grouped_linear, has_packed_bytes

IMPLEMENTATION = "packweight"
STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")


def is_experts(module: nn.Module) -> bool:
    """Whether this is a block that transformers runs through its ExpertsInterface."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys()


def use_packed_experts(model: nn.Module) -> None:
    """Run the blocks that hold a packed stack through `experts_forward`, and the others as transformers does."""
    for module in filter(is_experts, model.modules()):
        config: Any = module.config
        stock = config.stock if isinstance(config, _PackedConfig) else config
        packed = any(isinstance(weight, PackedTensor) for weight in module.parameters())
        vars(module)["config"] = _PackedConfig(stock) if packed else stock


@contextmanager
def observing_experts(block: nn.Module, observe: Callable[..., None]) -> Iterator[None]:
    """Tells `observe(stack's name, inputs, outputs, m_sizes, tokens)` of each product; `tokens` is the block's input
    if that is what the stack reads. Dense blocks take this path too."""
    config = block.config
    vars(block).update(
        config=config if isinstance(config, _PackedConfig) else _PackedConfig(config), packweight_observer=observe
    )
    try:
        yield
    finally:
        vars(block)["config"] = config
        del vars(block)["packweight_observer"]


class _PackedConfig:
    """One block's view of the model's config. Dense models may share that config, so it is left as it is."""

    _experts_implementation = IMPLEMENTATION

    def __init__(self, stock: Any) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(IMPLEMENTATION, experts_forward)
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        # Through __init__, so that a process that unpickles the model registers the implementation too.
        return _PackedConfig, (self.stock,)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sort the (token, expert) pairs by expert, multiply each group with its expert, and sum for each token.

    Every shape is known beforehand, so nothing here waits for an accelerator.
    """
    tokens, top_k = top_k_index.shape
    ids, order = top_k_index.reshape(-1).sort(stable=True)
    m_sizes = ids.new_zeros(experts.num_experts).index_add_(0, ids, torch.ones_like(ids))
    x = hidden_states.index_select(0, order // top_k)
    if experts.has_gate:
        x = upstream.apply_gate(experts, _project(experts, "gate_up_proj", x, ids, m_sizes, hidden_states))
    else:
        x = experts.act_fn(_project(experts, "up_proj", x, ids, m_sizes, hidden_states))
    x = _project(experts, "down_proj", x, ids, m_sizes)
    if getattr(experts, "has_post_expert_norm", False):
        x = upstream.apply_post_expert_norm(experts, x, ids)
    # Unlike index_add_, unsorting and summing is deterministic and accumulates in float32.
    x = torch.empty_like(x).index_copy_(0, order, x).unflatten(0, (tokens, top_k))
    return (x * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


def _project(experts: Any, name: str, x: Tensor, ids: Tensor, m_sizes: Tensor, tokens: Tensor | None = None) -> Tensor:
    weight = getattr(experts, name)
    if experts.is_transposed:
        weight = weight.transpose(-1, -2)
    y = (grouped_linear if has_packed_bytes(weight) else dense_grouped_linear)(x, weight, m_sizes)
    if observe := vars(experts).get("packweight_observer"):
        observe(name, x, y, m_sizes, tokens)
    return y + getattr(experts, f"{name}_bias").index_select(0, ids) if experts.has_bias else y
