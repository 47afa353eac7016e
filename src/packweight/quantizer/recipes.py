"""The names of whole-model formats, and which weight of a model gets which format under each."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.encode import format_name
from packweight.formats.exl2.recipe import MAX_BITS, MIN_BITS
from packweight.formats.gguf.encode import check_writable
from packweight.quantizer.mixes import MIXES, Place, choose_type

# Matched against GGUF, transformers and diffusers names alike. The first match decides.
_ROLES = {
    "lookup": r"(^|\.)(wpe|position_embd|token_types|embed_positions|(position|token_type)_embeddings?"
    r"|relative_attention_bias|attn_rel_b)\.weight$",
    "router": r"(ffn_gate_inp(_shexp)?|router(\.layer)?|(mlp|moe)\.gate|shared_expert_gate)\.weight$",
    "value": r"(attn_v|attn_qkv|attn_kv_b|v_proj|qkv_proj|kv_b_proj|c_attn|query_key_value|to_v|qkv|attn\.v)\.weight$",
    "key": r"(attn_k|k_proj)\.weight$",
    "query": r"(attn_q|q_proj)\.weight$",
    "attention_output": r"(attn_output|o_proj|attn\.c_proj|attn\.out_proj|attention\.dense)\.weight$",
    "down": r"ffn_down|down_proj|(mlp\.c_proj|dense_4h_to_h|output_linear|\.w2|net\.2|ffn\.2|mlp\.2)\.weight$",
    "gate_up": r"ffn_gate|ffn_up|gate_proj|up_proj|(c_fc|dense_h_to_4h|input_linear|\.w1|\.w3)\.weight$",
}


# The mix that a budget of GGUF types takes its embedding, its head and its name from, below each number of bits.
_NEAREST_MIXES = {3.1: "q2_k", 4.2: "q3_k_m", 5.2: "q4_k_m", 6.2: "q5_k_m", 7.5: "q6_k", math.inf: "q8_0"}
BUDGETED = ("gguf", "higgs")


def nearest_recipe(format: str, bits: Any) -> str:
    """The fixed recipe that `gguf` and `higgs` start from, and for the other formats their own name."""
    if bits is None and format in BUDGETED:
        fixed = "q4_k_m" if format == "gguf" else "higgs4"
        raise PackweightError(f"{format} is a mix that fits a budget, so it needs bits, such as 4.5; {fixed} does not")
    if bits is None:
        return format
    if format not in (*BUDGETED, "exl2"):
        raise PackweightError(f"{format} has a fixed size and takes no --bits; gguf, higgs and exl2 do")
    if not (isinstance(bits, int | float) and MIN_BITS <= bits <= MAX_BITS):
        raise PackweightError(f"{format} takes bits from {MIN_BITS} to {MAX_BITS}, not {bits!r}")
    if format == "gguf":
        return next(mix for limit, mix in _NEAREST_MIXES.items() if bits < limit)
    return f"higgs{min(int(bits), 4)}" if format == "higgs" else format


def takes_feedback(format: str) -> bool:
    return format.startswith(("higgs", "exl2")) or (is_gguf(format) and format not in FLOAT_BLOCKS)


def recipe_name(format: str) -> str:
    """The name of a format or a mix that can be written, in lower case."""
    name = format_name(format, (*MIXES, *BUDGETED))
    check_writable(name)
    return name


def is_gguf(format: str) -> bool:
    return any(recipe_name(format) in names for names in (["gguf"], MIXES, GGUF_BLOCKS, FLOAT_BLOCKS))


def plan_formats(
    format: str,
    shapes: Mapping[str, Sequence[int]],
    config: Mapping[str, Any],
    *,
    embedding: str | None = None,
    head: str | None = None,
    has_importance: bool = False,
) -> dict[str, str]:
    """The format of each weight in `shapes` that should be packed. A tied embedding is passed as `head`.

    `config` has the keys of a transformers config.json, or none. Routers and position tables are left out, and
    so are the embedding and the head in formats whose own runtimes expect them dense.
    """
    format = recipe_name(format)
    roles = {name: "head" if name == head else "embedding" if name == embedding else _role(name) for name in shapes}
    roles = {name: role for name, role in roles.items() if role not in ("lookup", "router")}
    if not is_gguf(format):
        return {name: format for name, role in roles.items() if role not in ("head", "embedding")}
    if format in FLOAT_BLOCKS:
        return dict.fromkeys(roles, format)

    heads = _count(config, "num_attention_heads") or 1
    heads_per_kv = heads // (_count(config, "num_key_value_heads") or heads)
    layers = layer_count(roles, config)
    experts = _count(config, "num_local_experts") or _count(config, "num_experts")
    plan = {}
    for name, role in roles.items():
        place = Place(_layer(name), layers, heads_per_kv, experts, has_importance)
        plan[name] = choose_type(format, role, shapes[name], place)
    return plan


def layer_count(names: Iterable[str], config: Mapping[str, Any]) -> int:
    return _count(config, "num_hidden_layers") or 1 + max(map(_layer, names), default=0)


def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def _layer(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def _count(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    return value if isinstance(value, int) else 0
