"""The tokenizer that a folder holds."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "*.model", "vocab.*")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def read_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """A folder need not hold weights."""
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
        _restore_cuts(loaded, folder / "tokenizer.json")
    except Exception as error:  # `tokenizers` raises the bare type
        raise PackweightError(
            f"cannot read the tokenizer of {folder} ({error}); copy its files from the original model"
        ) from error
    return loaded


def _restore_cuts(tokenizer: Any, file: Path) -> None:
    """GPT2Tokenizer puts its own cuts in place of the file's, though SmolLM2 was trained on single digits."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and file.is_file():
        stated = Tokenizer.from_file(str(file)).pre_tokenizer
        if isinstance(stated, pre_tokenizers.Sequence):
            backend.pre_tokenizer = stated
