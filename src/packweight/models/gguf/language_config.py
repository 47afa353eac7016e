"""Qwen-VL's language model has one config inside the multimodal model, and another when it stands alone."""

import copy
import dataclasses
from typing import Any

import transformers

from packweight.architectures.records.qwen_vl import ALONE, DEEPSTACK


def alone(config: Any) -> Any:
    """A copy of the config of a multimodal model's language model, as a GGUF file without the tower is read."""
    text = config.get_text_config()
    if text.model_type not in ALONE:
        return copy.deepcopy(text)
    model_type, sections = ALONE[text.model_type]
    rope = {name: value for name, value in text.rope_parameters.items() if name not in ("type", "mrope_interleaved")}
    changes: dict[str, Any] = {"rope_parameters": {"mrope_section": list(sections)} | rope}
    if model_type != "qwen2":
        changes[DEEPSTACK] = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))
    if model_type == "qwen3_moe":
        changes["norm_topk_prob"] = True
    return recast(text, model_type, ignore_keys_at_rope_validation={"mrope_section"}, **changes)


def recast(config: Any, model_type: str, **changes: Any) -> Any:
    """A config of `model_type`, with the settings that it shares with this one."""
    names = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    names |= {"bos_token_id", "eos_token_id", "is_causal", "head_dim"}  # models read these, declared or not
    names -= {"architectures", "transformers_version"}
    shared = {name: copy.deepcopy(getattr(config, name)) for name in names if hasattr(config, name)}
    return transformers.AutoConfig.for_model(model_type, **shared | changes)
