"""Phi."""

from packweight.architectures import rules
from packweight.architectures.records.common import DECODER, FUSED_MLP, SILU_DECODER, layer, layer_norm_keys, variant
from packweight.architectures.rope import ROPE

# fmt: off
PHI2 = variant(
    DECODER, "phi2", "phi",
    tensors={"model.final_layernorm": "output_norm"} | layer({
        "self_attn.dense": "attn_output", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
        "self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm",
    }),
    keys=layer_norm_keys("layer_norm_eps"), defaults={"hidden_act": "gelu_new"},
    rules=(rules.HEADS, rules.fractional_rope(1.0), ROPE),
)
PHI3 = variant(
    SILU_DECODER, "phi3", "phi3",
    tensors=FUSED_MLP | layer({"self_attn.qkv_proj": "attn_qkv"} | {f"self_attn.{x}_proj": None for x in "qkv"}),
    rules=(rules.HEADS, rules.fractional_rope(1.0), ROPE, rules.PHI3_LENGTHS),
)
# fmt: on

RECORDS = (PHI2, PHI3)
