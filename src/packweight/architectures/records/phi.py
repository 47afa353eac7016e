"""Phi."""

from packweight.architectures import rules
from packweight.architectures.records.common import FUSED_MLP, SILU_DECODER, layer, variant
from packweight.architectures.rope import ROPE

# fmt: off
PHI3 = variant(
    SILU_DECODER, "phi3", "phi3",
    tensors=FUSED_MLP | layer({"self_attn.qkv_proj": "attn_qkv"} | {f"self_attn.{x}_proj": None for x in "qkv"}),
    rules=(rules.HEADS, rules.fractional_rope(1.0), ROPE, rules.PHI3_LENGTHS),
)
# fmt: on

RECORDS = (PHI3,)
