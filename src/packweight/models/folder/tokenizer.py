"""The tokenizer that a folder holds."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "*.model", "vocab.*")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def read_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """A folder need not hold weights."""
    tokenizer = _read(folder)
    # A byte order mark in the template's file would start every prompt.
    if isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: text.removeprefix("\ufeff") for name, text in templates.items()}
    elif isinstance(templates, str):
        tokenizer.chat_template = templates.removeprefix("\ufeff")
    return tokenizer


def _read(folder: Path) -> PreTrainedTokenizerBase:
    if not has_tokenizer(folder):
        raise PackweightError(f"{folder} has no tokenizer files; copy them from the original model")
    kind = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class")).lower()
    glm = read_json(folder / "config.json").get("model_type") == "chatglm" or kind.startswith("chatglm")
    if glm and not (folder / "tokenizer.json").is_file():
        from packweight.models.chatglm import tokenizer

        return tokenizer.read_tokenizer(folder)
    loader = transformers.PreTrainedTokenizerFast if glm else transformers.AutoTokenizer
    try:
        loaded = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        _restore_pre_tokenizer(loaded)
    except Exception as error:  # `tokenizers` raises the bare type
        marked = ", ".join(sorted(file.name for file in folder.glob("*.json") if _has_byte_order_mark(file)))
        way_out = f"save {marked} as UTF-8 without a BOM" if marked else "copy its files from the original model"
        raise PackweightError(f"cannot read the tokenizer of {folder} ({error}); {way_out}") from error
    return loaded


def _has_byte_order_mark(file: Path) -> bool:
    if not file.is_file() or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        return stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def stated_pre_tokenizer(tokenizer: Any) -> dict[str, Any] | None:
    """The rules in a byte-level tokenizer's tokenizer.json, if its class has put its own in their place.

    GPT2Tokenizer does, though SmolLM2 was trained on single digits.
    """
    backend, file = getattr(tokenizer, "backend_tokenizer", None), Path(tokenizer.name_or_path, "tokenizer.json")
    if type(tokenizer) is transformers.PreTrainedTokenizerFast or not tokenizer.name_or_path or not file.is_file():
        return None
    if backend is None or "ByteLevel" not in repr(backend.pre_tokenizer):
        return None
    stated = json.loads(file.read_bytes()).get("pre_tokenizer") or {}
    return stated if any(step["type"] == "ByteLevel" for step in stated.get("pretokenizers", ())) else None


def _restore_pre_tokenizer(tokenizer: Any) -> None:
    if stated := stated_pre_tokenizer(tokenizer):
        sections = {"pre_tokenizer": stated, "model": {"type": "BPE", "vocab": {}, "merges": []}}
        tokenizer.backend_tokenizer.pre_tokenizer = Tokenizer.from_str(json.dumps(sections)).pre_tokenizer
