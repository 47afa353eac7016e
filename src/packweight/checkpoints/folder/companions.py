"""The files beside the weights that belong to a model, and so travel with it and leave with it. Never code."""

import re
from collections.abc import Iterable
from pathlib import Path

from packweight.checkpoints.folder.files import read_json

TOKENIZER = re.compile(
    r"(tokenizer(_config|\.\d[\d.]*)?|special_tokens_map|added_tokens|normalizer|tekken|emoji)\.json"
    r"|(\w+_)?vocab([-_]\w+)?\.(json|txt|bin)|merges\.txt|bpe\.codes|dict\.txt|(source|target)\.spm|[\w-]+\.tiktoken"
    r"|(tokenizer|tiktoken|spiece|spm\w*|sentencepiece(\.bpe)?|ice_text)\.model(\.v\w+)?|\w+\.tokenizer"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR = re.compile(r"((video_)?pre)?processor_config\.json|audio_tokenizer_config\.json|chat_template\.json")
_EMBEDDER = re.compile(r"(modules|config_sentence_transformers|sentence_\w+_config|router_config)\.json")
# sentence-transformers keeps each further module, such as the pooling, in a numbered folder.
_MODULE = re.compile(r"\d+_\w+/(\w*config\.json|model\.safetensors|pytorch_model\.bin)")
CONFIGS = ("config.json", "generation_config.json")


def companion_names(names: Iterable[str]) -> list[str]:
    """Of a folder's files, those of its tokenizer, its processor and its sentence-transformers modules."""
    names = list(names)
    patterns = [TOKENIZER, _PROCESSOR, _EMBEDDER, *([_MODULE] if "modules.json" in names else [])]
    return [name for name in names if any(pattern.fullmatch(name) for pattern in patterns)]


def module_names(names: Iterable[str]) -> list[str]:
    """Those of the sentence-transformers modules alone."""
    return [name for name in names if _EMBEDDER.fullmatch(name) or _MODULE.fullmatch(name)]


def companions_in(folder: Path) -> list[str]:
    inner = [*folder.glob("additional_chat_templates/*"), *folder.glob("[0-9]*_*/*")]
    return companion_names(sorted(p.relative_to(folder).as_posix() for p in [*folder.glob("*"), *inner] if p.is_file()))


def holds_model_config(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").keys() & {"model_type", "_class_name"})
