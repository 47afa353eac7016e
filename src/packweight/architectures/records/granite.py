"""Granite, which is Llama with multipliers."""

from packweight.architectures import rules
from packweight.architectures.records.common import EXPERT_KEYS, experts, variant
from packweight.architectures.records.llama import LLAMA
from packweight.architectures.rope import OPTIONAL_ROPE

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
# fmt: on

RECORDS = (GRANITE, MINICPM, GRANITE_MOE)
