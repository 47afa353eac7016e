"""LFM2, in which most layers have a short convolution in place of attention."""

from typing import Any

from packweight.architectures import routing, rules
from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values
from packweight.architectures.records.common import NUM_EXPERTS_KEYS, SILU_DECODER, experts, layer, variant
from packweight.architectures.rope import ROPE
from packweight.architectures.transforms import SQUEEZE_KERNEL


def _read_limits(header: Header, values: Values) -> Values:
    header.require("attention.sliding_window", 0)
    header.require("attention.causal", True)  # else llama.cpp centres the convolution too
    return {"conv_bias": any(name.endswith("shortconv.conv.bias") for name in header.shapes)}


def _width(config: Any) -> int:
    """The dense models' configs state it before a formula is applied."""
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width, step = 2 * config.intermediate_size // 3, config.block_multiple_of
    multiplier = config.block_ffn_dim_multiplier
    return width if multiplier is None else -(-int(multiplier * width) // step) * step


# fmt: off
_RULES = (rules.HEADS, ROPE, rules.layers_without_keys("conv"), Rule(_read_limits))

LFM2 = variant(
    SILU_DECODER, "lfm2", "lfm2",
    tensors={"model.embedding_norm": "token_embd_norm"} | layer({
        "operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm",
        "feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
    }),
    keys={"rms_norm_eps": None, "norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"},
    rules=(*_RULES, Rule(
        lambda header, values: {"block_auto_adjust_ff_dim": False},
        lambda config: {"feed_forward_length": _width(config)},
    )),
    transforms=((r"conv\.conv\.weight", SQUEEZE_KERNEL),),
)
LFM2_MOE = variant(
    LFM2, "lfm2moe", "lfm2_moe",
    tensors=experts("feed_forward") | layer({"feed_forward.expert_bias": "exp_probs_b.bias"}),
    keys=NUM_EXPERTS_KEYS | {"moe_intermediate_size": "expert_feed_forward_length"},
    defaults={"norm_topk_prob": True, "routed_scaling_factor": 1.0, "use_expert_bias": True},
    rules=(*_RULES, routing.gating(routing.SIGMOID), routing.leading_dense_layers("num_dense_layers")),
)
# fmt: on

RECORDS = (LFM2, LFM2_MOE)
