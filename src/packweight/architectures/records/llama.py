"""Llama, and the decoders that are stored as it is."""

from typing import Any

from packweight.architectures import rules, transforms
from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values
from packweight.architectures.records.common import EXPERT_KEYS, SILU_DECODER, experts, layer, shared_expert, variant
from packweight.architectures.rope import MINISTRAL_YARN

# llama.cpp knows Llama 4 Maverick, which does not normalise its queries and keys, by its experts.
_MAVERICK_EXPERTS = 128


def _read_llama4_layers(header: Header, values: Values) -> Values:
    """A window of 0 stands for a model without chunks, all of whose layers have RoPE. Any other is not read."""
    layers, count = header.layers, header.get("expert_count", 0)
    is_chunked = header.get("attention.sliding_window", True)
    usual = rules.all_but_every(4 if is_chunked else 0, layers)
    chunks = header.get("attention.sliding_window_pattern", usual) if is_chunked else [False] * layers
    chunks = chunks[:layers] if isinstance(chunks, list) else rules.all_but_every(chunks, layers)
    return {
        "no_rope_layers": [*map(int, header.get("attention.rope_pattern", usual)[:layers])],
        "layer_types": ["chunked_attention" if chunked else rules.FULL for chunked in chunks],
        # Only Ollama's files state these two.
        "use_qk_norm": header.get("use_qk_norm", count != _MAVERICK_EXPERTS),
        "attention_chunk_size": header.get("attention.chunk_size", 0) or values["attention_chunk_size"],
        "num_local_experts": count,
        "num_experts_per_tok": header.get("expert_used_count", 0),
        "moe_layers": [number for number in range(layers) if f"blk.{number}.ffn_gate_inp.weight" in header.shapes],
    }


def _write_llama4_layers(config: Any) -> Values:
    chunks, sparse = [kind != rules.FULL for kind in config.layer_types], config.moe_layers
    return {
        "attention.rope_pattern": [*map(bool, config.no_rope_layers)],
        "attention.sliding_window_pattern": chunks if any(chunks) else None,
        "attention.sliding_window": None if any(chunks) else 0,
        "expert_count": config.num_local_experts if sparse else 0,
        "expert_used_count": config.num_experts_per_tok if sparse else 0,
        "interleave_moe_layer_step": min(sparse) + 1 if sparse else 0,
    }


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
# Mistral Small 3 has this name too, and no scale of its queries.
MISTRAL3 = variant(MISTRAL, "mistral3", "mistral", rules=(*LLAMA.rules, MINISTRAL_YARN))
MINISTRAL3 = variant(
    MISTRAL3, "mistral3", "ministral3", when=lambda header: "attention.temperature_scale" in header.keys
)
LLAMA4 = variant(
    SILU_DECODER, "llama4", "llama4_text",
    tensors=experts("feed_forward", "router") | shared_expert("feed_forward.shared_expert") | layer({
        f"feed_forward.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")
    }),
    keys={
        "intermediate_size": "expert_feed_forward_length", "intermediate_size_mlp": "feed_forward_length",
        "interleave_moe_layer_step": "interleave_moe_layer_step",
    },
    defaults={"attention_chunk_size": 8192, "attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1},
    rules=(*LLAMA.rules, Rule(_read_llama4_layers, _write_llama4_layers)),
    transforms=((r"\.experts\.", transforms.UNDECLARED_TRANSPOSE),),
)
# fmt: on

RECORDS = (LLAMA, MISTRAL, MIXTRAL, INTERNLM2, SMOLLM3, MISTRAL3, MINISTRAL3, LLAMA4)
