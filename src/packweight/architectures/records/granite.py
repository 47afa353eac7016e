"""Granite, which is Llama with multipliers."""

import inspect
from typing import Any

from packweight.architectures import rules
from packweight.architectures.header import Header
from packweight.architectures.record import Architecture, Rule, Values
from packweight.architectures.records import mamba
from packweight.architectures.records.common import EXPERT_KEYS, experts, layer, variant
from packweight.architectures.records.llama import LLAMA
from packweight.architectures.rope import OPTIONAL_ROPE
from packweight.errors import PackweightError


def _shared_network(suffix: str) -> dict[str, Any]:
    gate_and_up = (f"ffn_gate{suffix}", f"ffn_up{suffix}")
    return layer({"shared_mlp.input_linear": gate_and_up, "shared_mlp.output_linear": f"ffn_down{suffix}"})


def _has_shared_expert(header: Header) -> bool:
    return "blk.0.ffn_up_shexp.weight" in header.shapes


def _read_shared_expert(header: Header, values: Values) -> Values:
    width = rules.rows_of(header, "ffn_up_shexp.weight") if _has_shared_expert(header) else 0
    return {"shared_intermediate_size": width}


def _normalises_by_group() -> bool:
    """Not in every version of transformers. The released models have one group."""
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridRMSNormGated

    return "group_size" in inspect.signature(GraniteMoeHybridRMSNormGated).parameters


def _read_mamba(header: Header, values: Values) -> Values:
    if not _normalises_by_group():
        header.require("ssm.group_count", 1)
    expand, rest = divmod(header.get("ssm.inner_size"), values["hidden_size"])
    if rest:
        raise PackweightError("ssm.inner_size is no multiple of embedding_length, as transformers' model needs")
    return {
        "mamba_expand": expand,
        "mamba_conv_bias": mamba.has_convolution_bias(header),
    }


def _has_mamba(config: Any) -> bool:
    return rules.LINEAR in config.layer_types


def _without_mamba(hybrid: Architecture, name: str) -> Architecture:
    """llama.cpp's hybrid needs a Mamba layer. Only our own key tells such a file from one of Granite 3."""
    return variant(
        hybrid,
        name,
        hybrid.model_type,
        keys=dict.fromkeys(mamba.KEYS),
        defaults={"mamba_n_heads": 1},  # it must divide the width, even if unused
        rules=tuple(rule for rule in hybrid.rules if rule is not _MAMBA),
        when=lambda header: False,
        writes=lambda config: bool(config.num_local_experts) == (name == "granitemoe"),
    )


_SHARED_EXPERT = Rule(
    _read_shared_expert, lambda config: {"expert_shared_feed_forward_length": config.shared_intermediate_size}
)
_MAMBA = Rule(_read_mamba, lambda config: {"ssm.inner_size": config.mamba_expand * config.hidden_size})
_POSITIONS = Rule(
    lambda header, values: {
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else "nope"
    },
    lambda config: {"rope.scaling.finetuned": config.position_embedding_type == "rope"},
)
_HYBRID_RULES = (rules.layers_without_keys(rules.LINEAR), _MAMBA, _POSITIONS)

# fmt: off
_SCALED_LLAMA = variant(
    LLAMA, "granite", "granite",
    keys={
        "embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    defaults={"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0},
    rules=(*LLAMA.rules, rules.ATTENTION_SCALE),
)
GRANITE = variant(_SCALED_LLAMA, "granite", "granite", rules=(*_SCALED_LLAMA.rules, OPTIONAL_ROPE))
MINICPM = variant(_SCALED_LLAMA, "minicpm", "granite", rules=(*_SCALED_LLAMA.rules, rules.MINICPM_SCALES))
GRANITE_MOE = variant(
    _SCALED_LLAMA, "granitemoe", "granitemoe", tensors=experts("block_sparse_moe", "router"), keys=EXPERT_KEYS
)
GRANITE_MOE_SHARED = variant(
    GRANITE_MOE, "granitemoe", "granitemoeshared", tensors=_shared_network("_shexp"),
    rules=(*GRANITE_MOE.rules, _SHARED_EXPERT), when=_has_shared_expert,
)
GRANITE_HYBRID = variant(
    GRANITE_MOE_SHARED, "granitehybrid", "granitemoehybrid", tensors=mamba.tensors("mamba"), keys=mamba.KEYS,
    rules=(*GRANITE_MOE_SHARED.rules, *_HYBRID_RULES),
    transforms=(*LLAMA.transforms, *mamba.transforms_of("mamba", "mamba_n_groups")),
    writes=lambda config: _has_mamba(config) and bool(config.num_local_experts),
)
# Without experts, the shared one is the layer's network.
DENSE_GRANITE_HYBRID = variant(
    GRANITE_HYBRID, "granitehybrid", "granitemoehybrid", tensors=_shared_network(""),
    keys={**dict.fromkeys((*EXPERT_KEYS, "intermediate_size")), "shared_intermediate_size": "feed_forward_length"},
    defaults=dict.fromkeys(EXPERT_KEYS, 0), rules=(*GRANITE_MOE.rules, *_HYBRID_RULES),
    when=lambda header: not header.get("expert_count", 0), writes=_has_mamba,
)
# fmt: on

RECORDS: tuple[Architecture, ...] = (
    GRANITE,
    MINICPM,
    GRANITE_MOE,
    GRANITE_MOE_SHARED,
    GRANITE_HYBRID,
    DENSE_GRANITE_HYBRID,
)
RECORDS += (_without_mamba(GRANITE_HYBRID, "granitemoe"), _without_mamba(DENSE_GRANITE_HYBRID, "granite"))
