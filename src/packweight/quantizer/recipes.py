"""Which weight of a model gets which format. The GGUF mixes choose the same types as llama.cpp's quantizer."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.encode import format_name
from packweight.formats.exl2.recipe import MAX_BITS, MIN_BITS
from packweight.formats.gguf.encode import check_writable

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


@dataclass(frozen=True)
class _Place:
    """What a mix may ask about a weight."""

    layer: int
    layers: int
    heads_per_kv: int
    experts: int
    has_importance: bool

    @property
    def early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def late(self) -> bool:
        return self.layer >= 7 * self.layers // 8

    @property
    def favoured(self) -> bool:
        return self.early or self.late or (self.layer - self.layers // 8) % 3 == 2

    @property
    def grouped(self) -> bool:
        return self.heads_per_kv >= 4


# A type, or a function that gives one. A false result leaves the weight at the mix's base type.
_Rule = str | Callable[[_Place], str | bool]


@dataclass(frozen=True)
class _Mix:
    base: str
    rules: Mapping[str, _Rule] = field(default_factory=dict)
    head: str = "q6_k"


def _mix(base: str, head: str = "q6_k", **rules: _Rule) -> _Mix:
    return _Mix(base, rules, head)


def _eight_experts(then: str, otherwise: str | bool = False) -> _Rule:
    return lambda at: then if at.experts == 8 else otherwise


def _iq2_mix(base: str, raised: str, attention_output: str | bool = False) -> _Mix:
    return _mix(
        base,
        head="q5_k",
        embedding=raised,
        value=lambda at: "q4_k" if at.grouped or at.experts >= 4 else raised,
        key=_eight_experts("q4_k"),
        down=lambda at: at.early and raised,
        attention_output=_eight_experts("q5_k", attention_output),
    )


def _medium_mix(base: str, **rules: _Rule) -> _Mix:
    return _mix(base, "q6_k", value=lambda at: at.favoured and "q6_k", down=lambda at: at.favoured and "q6_k", **rules)


def _iq4_mix(base: str) -> _Mix:
    return _mix(
        base,
        value=lambda at: at.grouped and "q5_k",
        down=lambda at: at.early and not at.has_importance and "q5_k",
        attention_output=_eight_experts("q5_k"),
    )


_MIXES = {
    "q4_0": _mix("q4_0", down=lambda at: at.early and at.has_importance and "q4_1"),
    "q5_0": _mix("q5_0", down=lambda at: at.early and at.has_importance and "q5_1"),
    "q4_1": _mix("q4_1"),
    "q5_1": _mix("q5_1"),
    "q8_0": _mix("q8_0", head="q8_0"),
    "q2_k": _mix(
        "q2_k",
        value=lambda at: "q4_k" if at.grouped else "q3_k",
        down="q3_k",
        attention_output=_eight_experts("q5_k", "q3_k"),
    ),
    "q2_k_s": _mix("q2_k", value=lambda at: at.grouped and "q4_k", down=lambda at: at.early and "q4_k"),
    "q3_k_s": _mix("q3_k", attention_output=_eight_experts("q5_k")),
    "q3_k_m": _mix(
        "q3_k",
        value=lambda at: "q5_k" if at.layer < 2 else "q4_k",
        down=lambda at: "q5_k" if at.layer < at.layers // 16 else "q4_k",
        attention_output=_eight_experts("q5_k", "q4_k"),
    ),
    "q3_k_l": _mix("q3_k", value="q5_k", down="q5_k", attention_output=_eight_experts("q3_k", "q5_k")),
    "q4_k_s": _mix(
        "q4_k",
        value=lambda at: at.layer < 4 and "q5_k",
        down=lambda at: at.early and "q5_k",
        attention_output=_eight_experts("q5_k"),
    ),
    "q4_k_m": _medium_mix("q4_k", attention_output=_eight_experts("q5_k")),
    "q5_k_s": _mix("q5_k"),
    "q5_k_m": _medium_mix("q5_k"),
    "q6_k": _mix("q6_k"),
    "iq2_xxs": _iq2_mix("iq2_xxs", "q2_k"),
    "iq2_xs": _iq2_mix("iq2_xs", "q2_k"),
    "iq2_s": _iq2_mix("iq2_xs", "iq3_s", attention_output="iq3_s"),
    "iq2_m": _iq2_mix("iq2_s", "iq3_s", attention_output="iq3_s"),
    "iq3_xxs": _mix(
        "iq3_xxs",
        head="q5_k",
        embedding="iq3_s",
        query="iq2_s",
        key="iq2_s",
        value=lambda at: "q4_k" if at.grouped else not at.has_importance and "iq3_s",
        down=lambda at: not at.has_importance and ("q4_k" if at.early else "q3_k"),
        attention_output=_eight_experts("q5_k", "iq3_s"),
    ),
    "iq3_xs": _mix(
        "iq3_s",
        query="iq3_xxs",
        key="iq3_xxs",
        value=lambda at: at.grouped and "q4_k",
        gate_up=lambda at: not (at.early or at.late) and "iq3_xxs",
        attention_output=_eight_experts("q5_k"),
    ),
    "iq3_s": _mix("iq3_s", value=lambda at: at.grouped and "q4_k", attention_output=_eight_experts("q5_k")),
    "iq3_m": _mix(
        "iq3_s",
        value="q4_k",
        down=lambda at: (at.early or (at.experts == 8 and at.favoured)) and "q4_k",
        attention_output=_eight_experts("q5_k", "q4_k"),
    ),
    "iq4_nl": _iq4_mix("iq4_nl"),
    "iq4_xs": _iq4_mix("iq4_xs"),
    "tq1_0": _mix("tq1_0", embedding="q4_k"),
    "tq2_0": _mix("tq2_0", embedding="q4_k"),
    "mxfp4_moe": _mix("q8_0", head="q8_0", experts="mxfp4"),
}

# For rows that are no whole number of blocks. Types that are not listed, and what still does not fit, become f16.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    **dict.fromkeys(("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs"), "iq4_nl"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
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
    name = format_name(format, (*_MIXES, *BUDGETED))
    check_writable(name)
    return name


def is_gguf(format: str) -> bool:
    return any(recipe_name(format) in names for names in (["gguf"], _MIXES, GGUF_BLOCKS, FLOAT_BLOCKS))


def fitting_type(name: str, columns: int) -> str:
    """The GGUF type `name`, or its fallback if rows of this length cannot have it."""
    while name in GGUF_BLOCKS and columns % GGUF_BLOCKS[name].values:
        name = _FALLBACKS.get(name, "f16")
    return name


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
        place = _Place(_layer(name), layers, heads_per_kv, experts, has_importance)
        plan[name] = fitting_type(_choose(format, role, shapes[name], place), shapes[name][-1])
    return plan


def layer_count(names: Iterable[str], config: Mapping[str, Any]) -> int:
    return _count(config, "num_hidden_layers") or 1 + max(map(_layer, names), default=0)


def _choose(format: str, role: str, shape: Sequence[int], place: _Place) -> str:
    mix = _MIXES.get(format) or _Mix(format)
    if role == "head":
        return "q8_0" if shape[-1] % GGUF_BLOCKS[mix.base].values else mix.head
    rule = mix.rules.get("experts" if len(shape) == 3 and "experts" in mix.rules else role, mix.base)
    chosen = str((rule(place) if callable(rule) else rule) or mix.base)
    if format in _MIXES and not format.startswith("iq2"):
        # Keys and values are a tiny share of these two kinds of model, so they are cheap to keep well.
        if role in ("key", "value") and place.experts == 8:
            return "q8_0"
        if role == "value" and place.layers == 80 and place.heads_per_kv > 1 and chosen in ("q3_k", "q4_k"):
            return "q5_k"
    return chosen


def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def _layer(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def _count(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    return value if isinstance(value, int) else 0
