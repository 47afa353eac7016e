"""The language models of Qwen2.5-VL and Qwen3-VL.

transformers gives them no head of their own. For text they compute what Qwen2 and Qwen3 do, so they are read as those,
with M-RoPE's sections kept in the config.
"""

from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Architecture, Rule, Values
from packweight.architectures.records.common import variant
from packweight.architectures.records.qwen import QWEN2, QWEN3, QWEN3_MOE
from packweight.architectures.rope import SECTIONS

# transformers' model type inside the multimodal model -> that of the language model alone, and the released sections.
ALONE = {
    "qwen2_5_vl_text": ("qwen2", (16, 24, 24)),
    "qwen3_vl_text": ("qwen3", (24, 20, 20)),
    "qwen3_vl_moe_text": ("qwen3_moe", (24, 20, 20)),
}
DEEPSTACK = "num_deepstack_layers"


def _has_sections(config: Any) -> bool:
    return bool(config.rope_parameters.get("mrope_section"))


def _with_sections(base: Architecture, name: str, *more: Rule) -> Architecture:
    usual = next(sections for model_type, sections in ALONE.values() if model_type == base.model_type)

    def read(header: Header, values: Values) -> Values:
        """Ollama's files state the sections under another key, or not at all."""
        sections = header.get("rope.mrope_section", None) or header.get("mrope_sections", None) or usual
        rope = {"mrope_section": list(sections[:3])} | values["rope_parameters"]
        return {"rope_parameters": rope, "ignore_keys_at_rope_validation": {"mrope_section"}}

    rules = (*base.rules, Rule(read, SECTIONS.write), *more)
    return variant(base, name, base.model_type, rules=rules, writes=_has_sections)


# The tower adds its features to this many of the first layers.
_DEEPSTACK = Rule(
    lambda header, values: {
        DEEPSTACK: header.get("n_deepstack_layers", len(header.get("vision.deepstack_visual_indexes", ())))
    },
    lambda config: {"n_deepstack_layers": getattr(config, DEEPSTACK, 0)},
)

RECORDS = (
    _with_sections(QWEN2, "qwen2vl"),
    _with_sections(QWEN3, "qwen3vl", _DEEPSTACK),
    _with_sections(QWEN3_MOE, "qwen3vlmoe", _DEEPSTACK),
)
