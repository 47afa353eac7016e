"""Llama, and the decoders that are stored as it is."""

from packweight.architectures import rules, transforms
from packweight.architectures.records.common import EXPERT_KEYS, SILU_DECODER, experts, variant

# fmt: off
LLAMA = variant(
    SILU_DECODER, "llama", "llama",
    transforms=((r"\.q_proj\.", transforms.QUERY_PAIRS), (r"\.k_proj\.", transforms.KEY_PAIRS)),
)
# Equals Llama but for a window, which llama.cpp does not apply. Only our own key tells the two apart.
MISTRAL = variant(LLAMA, "llama", "mistral", defaults={"sliding_window": None}, when=lambda header: False)
MIXTRAL = variant(
    LLAMA, "llama", "mixtral", tensors=experts(), keys=EXPERT_KEYS,
    when=lambda header: bool(header.get("expert_count", 0)),
)
# InternLM2 and MiniCPM have no classes in transformers. Once converted, they compute what Llama and Granite do.
INTERNLM2 = variant(LLAMA, "internlm2", "llama")
SMOLLM3 = variant(LLAMA, "smollm3", "smollm3", rules=(*LLAMA.rules, rules.LAYERS_WITHOUT_ROPE))
# fmt: on

RECORDS = (LLAMA, MISTRAL, MIXTRAL, INTERNLM2, SMOLLM3)
