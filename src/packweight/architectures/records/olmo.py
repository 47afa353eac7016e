"""OLMo."""

from packweight.architectures import rules
from packweight.architectures.records.common import NORMS_AFTER, NUM_EXPERTS_KEYS, SILU_DECODER, experts, variant
from packweight.architectures.records.llama import LLAMA
from packweight.architectures.rope import rope_by_layer_type

# fmt: off
OLMO = variant(
    LLAMA, "olmo", "olmo", keys={"rms_norm_eps": None, "clip_qkv": "attention.clamp_kqv"},
    defaults={"clip_qkv": None}, rules=(*LLAMA.rules, rules.OLMO_EPSILON),
)
OLMO2 = variant(SILU_DECODER, "olmo2", "olmo2", tensors=NORMS_AFTER)
OLMO3 = variant(
    OLMO2, "olmo2", "olmo3",
    rules=(rules.HEADS, rules.BIASES, rope_by_layer_type(), rules.sliding_window(4, stated=True)),
    when=lambda header: bool(header.get("attention.sliding_window", 0)),
)
OLMOE = variant(
    SILU_DECODER, "olmoe", "olmoe", tensors=experts(), keys=NUM_EXPERTS_KEYS,
    defaults={"norm_topk_prob": False, "clip_qkv": None},
)
# fmt: on

RECORDS = (OLMO, OLMO2, OLMO3, OLMOE)
