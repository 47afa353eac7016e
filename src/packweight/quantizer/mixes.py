"""GGUF's mixes, which choose the same type for each weight as llama.cpp's quantizer does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from packweight.formats.blocks import GGUF_BLOCKS


@dataclass(frozen=True)
class WeightPosition:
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
_Rule = str | Callable[[WeightPosition], str | bool]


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


MIXES = {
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


def fitting_type(name: str, columns: int) -> str:
    """The type itself, or its fallback if rows of this length cannot have it."""
    while name in GGUF_BLOCKS and columns % GGUF_BLOCKS[name].values:
        name = _FALLBACKS.get(name, "f16")
    return name


def preferred_type(format: str, role: str, shape: Sequence[int], place: WeightPosition) -> str:
    """Under a mix or a single block type."""
    mix = MIXES.get(format) or _Mix(format)
    if role == "head":
        return "q8_0" if shape[-1] % GGUF_BLOCKS[mix.base].values else mix.head
    rule = mix.rules.get("experts" if len(shape) == 3 and "experts" in mix.rules else role, mix.base)
    chosen = str((rule(place) if callable(rule) else rule) or mix.base)
    if format in MIXES and not format.startswith("iq2"):
        # Keys and values are a tiny share of these two kinds of model, so they are cheap to keep well.
        if role in ("key", "value") and place.experts == 8:
            return "q8_0"
        if role == "value" and place.layers == 80 and place.heads_per_kv > 1 and chosen in ("q3_k", "q4_k"):
            return "q5_k"
    return chosen
