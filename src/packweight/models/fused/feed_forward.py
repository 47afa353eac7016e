"""Reads the half of a stock layer that works on each token alone."""

from dataclasses import replace
from statistics import NormalDist
from typing import Any

from packweight.engine.decoder import Experts, FeedForward, Gating, Projection, Router
from packweight.models.fused.reader import Reader, base_of, child, regrouped

_BLOCKS = ("block_sparse_moe", "mlp", "feed_forward")


def read_feed_forward(reader: Reader, layer: Any) -> tuple[FeedForward | None, Experts | None]:
    """The layer's network or shared expert, and its experts."""
    block = layer if hasattr(layer, "experts") else child(layer, *_BLOCKS, "shared_mlp")
    if not hasattr(block, "experts"):
        return _network(reader, block), None
    shared = child(block, "shared_expert", "shared_experts") or child(layer, "mlp" if block is layer else "shared_mlp")
    experts = Experts(
        router=_router(reader, block),
        network=_stacked_network(reader, block.experts),
        shared_gate=reader.optional_projection(block, "shared_expert_gate"),
        before=reader.optional_norm(layer, "pre_feedforward_layernorm_2"),
        after=reader.optional_norm(layer, "post_feedforward_layernorm_2"),
        after_shared=reader.optional_norm(layer, "post_feedforward_layernorm_1"),
    )
    return None if shared is None else _network(reader, shared), experts


def _network(reader: Reader, module: Any) -> FeedForward:
    gate_up = reader.projection(module, "gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "input_linear")
    down = reader.projection(module, "down_proj", "w2", "output_linear")
    sparsity = getattr(module, "activation_sparsity", 0)
    return FeedForward(gate_up, down, reader.gating(module), NormalDist().inv_cdf(sparsity) if sparsity > 0 else None)


def _stacked_network(reader: Reader, module: Any) -> FeedForward:
    gate_up, down = (
        Projection((reader.linear(module, name, f"{name}_bias"),)) for name in ("gate_up_proj", "down_proj")
    )
    experts = base_of(module)
    if not reader.family.clamped_swiglu:
        return FeedForward(gate_up, down, reader.gating(experts))
    gates, ups = regrouped((1, 1), gate_up.outputs // 2)
    gate_up.order = (*gates, *ups)
    return FeedForward(gate_up, down, Gating("clamped_swiglu", experts.alpha, experts.limit))


def _router(reader: Reader, block: Any) -> Router:
    wrapped = child(block, "router", "gate")
    module, family = base_of(wrapped), reader.family

    def setting(*names: str, default: Any) -> Any:
        return next((value for owner in (module, block) if (value := child(owner, *names)) is not None), default)

    if hasattr(module, "per_expert_scale"):  # Gemma 4
        norm = reader.norm(module.norm, module.hidden_size)
        return Router(
            logits=reader.projection(module, "proj"),
            top_k=reader.config.top_k_experts,
            norm=replace(norm, weight=reader.vector(module, "scale"), factor=module.scalar_root_size),
            expert_scales=reader.vector(module, "per_expert_scale"),
        )
    bias = setting("e_score_correction_bias", "expert_bias", default=None)
    grouped = setting("topk_method", default=None) != "greedy"
    return Router(
        logits=Projection((reader.linear(wrapped),)),
        top_k=setting("top_k", default=0),
        sigmoid=family.sigmoid_router,
        bias=None if bias is None else bias.detach(),
        groups=setting("num_group", "n_group", default=1) if grouped else 1,
        top_groups=setting("topk_group", default=1) if grouped else 1,
        group_best=2 if family.sigmoid_router else 1,
        renormalise=bool(setting("norm_topk_prob", default=family.renormalises)),
        scale=setting("routed_scaling_factor", default=1),
    )
