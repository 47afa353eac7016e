"""The forward pass of transformers' mixture-of-experts blocks, on packed stacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.models.stand_ins import StandIn, install
from packweight.tensor import PackedTensor, grouped_linear
from packweight.tensor.low_rank import dense_grouped_linear, has_packed_bytes

IMPLEMENTATION = "packweight"
STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")


def is_experts(module: nn.Module) -> bool:
    """Whether this is a block that transformers runs through its ExpertsInterface."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys()


def takes_every_token(module: nn.Module) -> bool:
    """Whether this is Llama 4's block, which gives each expert all tokens, as zeros where it was not chosen."""
    return type(module).__name__ == "Llama4TextExperts"


def has_transposed_stacks(module: Any) -> bool:
    """Whether it holds its weights as [experts, in, out]."""
    return takes_every_token(module) or bool(getattr(module, "is_transposed", False))


def use_packed_experts(model: nn.Module) -> None:
    """Run the blocks that hold a packed stack through `experts_forward`, and the others as transformers does."""
    for module in filter(takes_every_token, model.modules()):
        if any(isinstance(weight, PackedTensor) for weight in module.parameters()):
            install(module, ChosenTokensForward)
    for module in filter(is_experts, model.modules()):
        config: Any = module.config
        stock = config.stock if isinstance(config, _PackedConfig) else config
        packed = any(isinstance(weight, PackedTensor) for weight in module.parameters())
        vars(module)["config"] = _PackedConfig(stock) if packed else stock


@contextmanager
def observing_experts(block: nn.Module, observe: Callable[..., None]) -> Iterator[None]:
    """Tells `observe(stack's name, inputs, outputs, m_sizes, tokens)` of each product; `tokens` is the block's input
    if that is what the stack reads. Dense blocks take this path too."""
    before, path = dict(vars(block)), dict[str, Any]()
    if takes_every_token(block):
        path["forward"] = ChosenTokensForward(block)
    elif not isinstance(block.config, _PackedConfig):
        path["config"] = _PackedConfig(block.config)
    vars(block).update(path, packweight_observer=observe)
    try:
        yield
    finally:
        for name in (*path, "packweight_observer"):
            del vars(block)[name]
        vars(block).update({name: before[name] for name in path.keys() & before.keys()})


class ChosenTokensForward(StandIn):
    """Skips the tokens that are zeros, whose results are zeros too, and so reads only the chosen experts."""

    name = "forward"

    def __call__(self, hidden_states: Tensor) -> Tensor:
        experts, chosen = self.module, hidden_states.any(dim=-1)
        m_sizes, rows = chosen.view(experts.num_experts, -1).sum(dim=1), chosen.nonzero()[:, 0]
        x, ids = hidden_states[rows], rows // max(len(chosen) // experts.num_experts, 1)
        gate, up = _project(experts, "gate_up_proj", x, ids, m_sizes, x).chunk(2, dim=-1)
        y = _project(experts, "down_proj", up * experts.act_fn(gate), ids, m_sizes)
        return y.new_zeros(hidden_states.shape).index_copy(0, rows, y)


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
    if has_transposed_stacks(experts):
        weight = weight.transpose(-1, -2)
    y = (grouped_linear if has_packed_bytes(weight) else dense_grouped_linear)(x, weight, m_sizes)
    if observe := vars(experts).get("packweight_observer"):
        observe(name, x, y, m_sizes, tokens)
    return y + getattr(experts, f"{name}_bias").index_select(0, ids) if getattr(experts, "has_bias", False) else y
