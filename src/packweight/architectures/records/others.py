"""Decoders that are the only ones of their family."""

from typing import Any

from packweight.architectures import routing, rules
from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values
from packweight.architectures.records.common import (
    DECODER,
    EXPERT_KEYS,
    NORMS_AFTER,
    SILU_DECODER,
    experts,
    layer,
    layer_norm_keys,
    variant,
)
from packweight.architectures.rope import NTK_ROPE, ROPE

# llama.cpp knows the one model with a window by its depth.
WINDOWED_EXAONE_LAYERS = 64
_EXAONE_WINDOW = rules.sliding_window(4, default=4096, stated=True)


def _read_exaone_window(header: Header, values: Values) -> Values:
    """With a window, only the sliding layers have RoPE."""
    if header.get("attention.sliding_window", header.layers == WINDOWED_EXAONE_LAYERS):
        return _EXAONE_WINDOW.read(header, values)
    return {"sliding_window": None, "layer_types": [rules.FULL] * header.layers}


def _write_exaone_window(config: Any) -> Values:
    window = config.sliding_window
    return _EXAONE_WINDOW.write(config) | {"attention.sliding_window": window} if window else {}


def _use_bias(header: Header, values: Values) -> Values:
    return {"use_bias": "blk.0.attn_output.bias" in header.shapes}


# fmt: off
STARCODER2 = variant(
    DECODER, "starcoder2", "starcoder2", tensors=layer({"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}),
    keys=layer_norm_keys("norm_epsilon"), defaults={"hidden_act": "gelu_pytorch_tanh", "sliding_window": None},
    rules=(rules.HEADS, ROPE, Rule(_use_bias)),
)
EXAONE4 = variant(
    SILU_DECODER, "exaone4", "exaone4", tensors=NORMS_AFTER,
    rules=(rules.HEADS, ROPE, Rule(_read_exaone_window, _write_exaone_window)),
)
ERNIE4_5 = variant(SILU_DECODER, "ernie4_5", "ernie4_5", rules=(rules.HEADS, ROPE, Rule(_use_bias)))
HUNYUAN_DENSE = variant(
    SILU_DECODER, "hunyuan-dense", "hunyuan_v1_dense",
    tensors=layer({"self_attn.query_layernorm": "attn_q_norm", "self_attn.key_layernorm": "attn_k_norm"}),
    rules=(rules.HEADS, rules.BIASES, NTK_ROPE),
)
SEED_OSS = variant(
    SILU_DECODER, "seed_oss", "seed_oss", tensors=layer({"post_attention_layernorm": "post_attention_norm"})
)
MINIMAX_M2 = variant(
    SILU_DECODER, "minimax-m2", "minimax_m2",
    tensors=experts() | layer({"mlp.e_score_correction_bias": "exp_probs_b.bias"}), keys=EXPERT_KEYS,
    rules=(
        rules.HEADS, rules.fractional_rope(1.0), ROPE, routing.gating(routing.SIGMOID),
        Rule(lambda header, values: {}, lambda config: {"expert_feed_forward_length": config.intermediate_size}),
    ),
)
# fmt: on

RECORDS = (STARCODER2, EXAONE4, ERNIE4_5, HUNYUAN_DENSE, SEED_OSS, MINIMAX_M2)
