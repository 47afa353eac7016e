"""DeepSeek V2 and V3, and the models with their latent attention, such as Kimi K2 and GLM-4.7-Flash."""

from typing import Any

from packweight.architectures import routing, rules
from packweight.architectures.header import Header
from packweight.architectures.matrices import EMBEDDING
from packweight.architectures.record import Architecture, Rule, Values
from packweight.architectures.records.common import SILU_DECODER, experts, layer, shared_expert, variant
from packweight.architectures.rope import LATENT_YARN, ROPE

_GLM_VOCABULARY = 154880
# The sizes of llama.cpp's cache: those of the latents, or in a file with attn_kv_b those of all heads.
_CACHE_KEYS = (
    "attention.head_count_kv",
    *(f"attention.{part}_length{form}" for part in ("key", "value") for form in ("", "_mla")),
)


def _read_latent_attention(header: Header, values: Values) -> Values:
    header.require("attention.temperature_scale", 0)
    rotated = header.get("rope.dimension_count")
    key_size = header.get("attention.key_length_mla", 0) or header.get("attention.key_length")
    return {
        "num_key_value_heads": values["num_attention_heads"],
        "q_lora_rank": rules.rows_of(header, "attn_q_a.weight") if "blk.0.attn_q_a.weight" in header.shapes else None,
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": header.get("attention.value_length_mla", 0) or header.get("attention.value_length"),
    }


def _write_latent_attention(config: Any) -> Values:
    return {
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def _read_softmax_router(header: Header, values: Values) -> Values:
    header.require("expert_weights_norm", False)
    return {"topk_method": "group_limited_greedy" if values["n_group"] > 1 else "greedy"}


def _read_layer_kinds(header: Header, values: Values) -> Values:
    dense = header.get("leading_dense_block_count", 0)
    return {"mlp_layer_types": ["dense" if number < dense else "sparse" for number in range(header.layers)]}


def _has_router_bias(header: Header) -> bool:
    return any(name.endswith("exp_probs_b.bias") for name in header.shapes)


def _with_older_layout(record: Architecture) -> tuple[Architecture, Architecture]:
    """Files from before April 2025 hold the keys' and the values' projection as the model does."""
    older = variant(
        record,
        record.name,
        record.model_type,
        tensors=layer({"self_attn.kv_b_proj": "attn_kv_b"}),
        when=lambda header: record.when(header) and "blk.0.attn_k_b.weight" not in header.shapes,
    )
    return record, older


# fmt: off
_RULES = (
    Rule(_read_latent_attention, _write_latent_attention), ROPE, LATENT_YARN, routing.GROUPED_EXPERTS,
)
_DENSE_LAYERS = routing.leading_dense_layers("first_k_dense_replace")

DEEPSEEK_V2 = variant(
    SILU_DECODER, "deepseek2", "deepseek_v2",
    tensors=experts() | shared_expert("mlp.shared_experts") | layer({
        "self_attn.q_a_proj": "attn_q_a", "self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
    }),
    keys={"kv_lora_rank": "attention.kv_lora_rank", "moe_intermediate_size": "expert_feed_forward_length"},
    layout_keys=_CACHE_KEYS,
    rules=(
        *_RULES, _DENSE_LAYERS, routing.gating(routing.SOFTMAX),
        Rule(_read_softmax_router, lambda config: {"expert_weights_norm": False}),  # the class ignores norm_topk_prob
    ),
)
DEEPSEEK_V3 = variant(
    DEEPSEEK_V2, "deepseek2", "deepseek_v3", tensors=layer({"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}),
    rules=(*_RULES, _DENSE_LAYERS, routing.gating(routing.SIGMOID), rules.DRAFT_LAYERS), when=_has_router_bias,
)
# It computes what V3 does. llama.cpp also knows it by its vocabulary.
GLM4_MOE_LITE = variant(
    DEEPSEEK_V3, "deepseek2", "glm4_moe_lite",
    rules=(
        *_RULES, routing.gating(routing.SIGMOID),
        Rule(_read_layer_kinds, lambda config: {"leading_dense_block_count": config.mlp_layer_types.count("dense")}),
    ),
    when=lambda header: _has_router_bias(header) and header.shapes[EMBEDDING][0] == _GLM_VOCABULARY,
)
# fmt: on

RECORDS = (*_with_older_layout(DEEPSEEK_V2), *_with_older_layout(DEEPSEEK_V3), *_with_older_layout(GLM4_MOE_LITE))
