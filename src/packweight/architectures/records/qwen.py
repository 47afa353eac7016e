"""Qwen."""

from packweight.architectures import rules, transforms
from packweight.architectures.records.common import (
    DECODER,
    NUM_EXPERTS_KEYS,
    SILU_DECODER,
    experts,
    layer,
    shared_expert,
    variant,
)
from packweight.architectures.rope import ROPE

# fmt: off
_SHARED_EXPERT = shared_expert("mlp.shared_expert") | layer({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"})
_SHARED_EXPERT_GATE = (r"shared_expert_gate\.", transforms.ONE_ROW)

QWEN2 = variant(SILU_DECODER, "qwen2", "qwen2", defaults={"use_sliding_window": False}, rules=(rules.HEADS, ROPE))
QWEN3 = variant(QWEN2, "qwen3", "qwen3", rules=DECODER.rules)
QWEN2_MOE = variant(
    QWEN2, "qwen2moe", "qwen2_moe", tensors=experts() | _SHARED_EXPERT, keys=NUM_EXPERTS_KEYS,
    defaults={"norm_topk_prob": False}, transforms=(_SHARED_EXPERT_GATE,),
    rules=(*QWEN2.rules, rules.QKV_BIAS, rules.EXPERT_WIDTH, rules.SHARED_EXPERT_WIDTH),
)
QWEN3_MOE = variant(
    QWEN3, "qwen3moe", "qwen3_moe", tensors=experts(), keys=NUM_EXPERTS_KEYS,
    defaults={"norm_topk_prob": True}, rules=(*QWEN3.rules, rules.EXPERT_WIDTH),
)
_DELTA_NET_RULES = (rules.fractional_rope(0.25), *DECODER.rules, rules.LINEAR_ATTENTION)
_DELTA_NET_TRANSFORMS = (
    (r"(?<!linear_attn\.)norm\.weight", transforms.PLUS_ONE), (r"conv1d", transforms.SQUEEZE_KERNEL),
    (r"A_log", transforms.NEGATIVE_EXP),
)
QWEN35 = variant(
    SILU_DECODER, "qwen35", "qwen3_5_text",
    tensors=layer({
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d", "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
        "linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias",
    }),
    keys={
        "linear_conv_kernel_dim": "ssm.conv_kernel", "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
    },
    rules=(*_DELTA_NET_RULES, rules.INTERLEAVED_SECTIONS),
    transforms=(
        (r"in_proj_qkv|conv1d", transforms.VALUE_HEADS_AFTER_KEYS),
        (r"in_proj_[zba]\.|A_log|dt_bias", transforms.VALUE_HEAD_ROWS),
        (r"out_proj", transforms.VALUE_HEAD_COLUMNS),
        *_DELTA_NET_TRANSFORMS,
    ),
)
QWEN35_MOE = variant(
    QWEN35, "qwen35moe", "qwen3_5_moe_text", tensors=experts() | _SHARED_EXPERT,
    keys={**NUM_EXPERTS_KEYS, "intermediate_size": None},
    rules=(*QWEN35.rules, rules.EXPERT_WIDTH, rules.SHARED_EXPERT_WIDTH),
    transforms=(*QWEN35.transforms, _SHARED_EXPERT_GATE),
)
QWEN3_NEXT = variant(
    QWEN35_MOE, "qwen3next", "qwen3_next",
    tensors=layer({"linear_attn.in_proj_qkvz": ("attn_qkv", "attn_gate"), "linear_attn.in_proj_ba": "ssm_ba"}),
    keys={"intermediate_size": "feed_forward_length"}, defaults={"norm_topk_prob": True},
    rules=(*_DELTA_NET_RULES, rules.EXPERT_WIDTH, rules.SHARED_EXPERT_WIDTH),
    transforms=(*_DELTA_NET_TRANSFORMS, _SHARED_EXPERT_GATE, (r"in_proj_qkvz", transforms.DELTA_NET_INPUTS)),
)
# The first files hold the delta net's input projection as the model does.
EARLY_QWEN3_NEXT = variant(
    QWEN3_NEXT, "qwen3next", "qwen3_next", tensors=layer({"linear_attn.in_proj_qkvz": "ssm_in"}),
    transforms=QWEN3_NEXT.transforms[:-1], when=lambda header: any(".ssm_in." in name for name in header.shapes),
)
# fmt: on

RECORDS = (QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE, QWEN35, QWEN35_MOE, QWEN3_NEXT, EARLY_QWEN3_NEXT)
