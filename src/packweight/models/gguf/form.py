"""Whether llama.cpp has a form for a model, and which part of the model that is."""

import copy
from dataclasses import dataclass
from typing import Any

from packweight.architectures.families import MULTIMODAL
from packweight.architectures.record import Architecture
from packweight.architectures.table import ARCHITECTURES
from packweight.models.gguf.language_config import alone
from packweight.models.origin import origin_of


@dataclass(frozen=True)
class LlamaForm:
    config: Any  # of the language model
    architecture: Architecture
    # The model's name for each of the language model's modules, and the name that this has alone. None: all of them.
    prefixes: dict[str, str] | None = None

    def text_name(self, name: str) -> str | None:
        """None for a tensor of a vision or audio tower."""
        if self.prefixes is None:
            return name
        return next((new + name.removeprefix(old) for old, new in self.prefixes.items() if name.startswith(old)), None)

    def file_names(self, name: str) -> tuple[str, ...]:
        text_name = self.text_name(name)
        return (self.architecture.file_names(text_name) if text_name else None) or ()


def llama_form(model: Any) -> LlamaForm | None:
    """Of a transformers model, which may be on the meta device. None if a file would keep its own names."""
    config, head = model.config, model.get_output_embeddings()
    # A file that has the tower under the model's own names keeps it.
    has_own_names = hasattr(model, "gguf_keys") and origin_of(model).mmproj is None
    has_tower = getattr(config, "vision_config", None) is not None and not has_own_names
    inner = config.get_text_config() if has_tower and not config.is_encoder_decoder else config
    text = copy.deepcopy(config) if inner is config else alone(config)
    for architecture in ARCHITECTURES:
        wanted = architecture.model_class
        is_of_type = architecture.model_type == text.model_type and architecture.writes(text)
        if is_of_type and (type(model).__name__ == wanted if wanted else head):
            break
    else:
        return None
    prefixes = None
    if inner is not config:
        names = {module: f"{name}." for name, module in model.named_modules()}
        decoders = [each for each in names if getattr(each, "config", None) is inner and hasattr(each, "embed_tokens")]
        if len(decoders) != 1:
            return None
        prefixes = {names[decoders[0]]: "model.", names[head]: "lm_head."}
    if prefixes and not _follow_head(config.model_type, text):
        return None
    text.architectures = [type(model).__name__] if prefixes is None else None
    if head is not None:
        text.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
    return LlamaForm(text, architecture, prefixes)


def _follow_head(model_type: str, text: Any) -> bool:
    """Most multimodal classes ignore how their text config would cap or scale the logits. False if that is unknown."""
    wrapper = MULTIMODAL.get(model_type)
    if model_type == "gemma3n" or (wrapper and wrapper.caps_logits):
        return True
    neutral = {"final_logit_softcapping": None, "logits_scaling": 1.0}
    ignored = {name: value for name, value in neutral.items() if getattr(text, name, value) != value}
    text.update(ignored)
    return bool(wrapper) or not ignored
