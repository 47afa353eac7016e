"""The settings of routers that scale their weights and choose within groups of experts, as DeepSeek's do."""

from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values

SOFTMAX, SIGMOID = 1, 2  # the values of expert_gating_func


def _read_weights(header: Header, values: Values) -> Values:
    groups = header.get("expert_group_count", 0) or 1
    return {
        "n_routed_experts": header.get("expert_count", 0),
        "num_experts_per_tok": header.get("expert_used_count", 0),
        "n_shared_experts": header.get("expert_shared_count", 1),
        "routed_scaling_factor": header.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": header.get("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": header.get("expert_group_used_count") if groups > 1 else 1,
    }


def _write_weights(config: Any) -> Values:
    grouped = getattr(config, "topk_method", None) != "greedy"
    return {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
        "expert_group_count": config.n_group if grouped else None,
        "expert_group_used_count": config.topk_group if grouped else None,
    }


GROUPED_EXPERTS = Rule(_read_weights, _write_weights)


def gating(function: int) -> Rule:
    """The model type fixes it. Converters state it only where the source's config did."""

    def read(header: Header, values: Values) -> Values:
        if header.get("expert_gating_func", 0):
            header.require("expert_gating_func", function)
        return {}

    return Rule(read, lambda config: {"expert_gating_func": function})


def leading_dense_layers(attribute: str) -> Rule:
    return Rule(
        lambda header, values: {attribute: header.get("leading_dense_block_count", 0)},
        lambda config: {"leading_dense_block_count": getattr(config, attribute)},
    )


def group_quirks(header: Header) -> dict[str, str | bool]:
    groups = header.get("expert_group_count", 0)
    eligible = groups > 1 and header.get("expert_count") // groups * header.get("expert_group_used_count")
    too_few = groups > 1 and eligible < header.get("expert_used_count")
    return {"topk_group": too_few and "makes up in another way for groups with fewer experts than a token takes"}


def group_limits(header: Header) -> dict[str, bool]:
    """What llama.cpp demands of the groups."""
    groups, used = header.get("expert_group_count", 0), header.get("expert_group_used_count", 0)
    return {"topk_group < n_group < n_routed_experts": groups <= 1 or used < groups < header.get("expert_count")}
