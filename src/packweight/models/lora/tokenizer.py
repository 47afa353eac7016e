"""The tokenizer that was saved with an adapter, which takes the place of the base model's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from packweight.checkpoints.adapter import tokenizer_files
from packweight.errors import PackweightError
from packweight.models.folder.tokenizer import has_tokenizer, read_tokenizer

_TEMPLATE = "chat_template.jinja"


def has_own_tokenizer(file: Path) -> bool:
    return bool(tokenizer_files(file)) and has_tokenizer(file.parent)


def adapter_tokenizer(file: Path, of_base: Callable[[], Any]) -> Any:
    """None if there is none beside `file`. A chat template alone goes on the base model's tokenizer."""
    if has_own_tokenizer(file):
        return read_tokenizer(file.parent)
    if _TEMPLATE not in tokenizer_files(file) or (tokenizer := of_base()) is None:
        return None
    try:
        tokenizer.chat_template = file.with_name(_TEMPLATE).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PackweightError(f"cannot read {file.with_name(_TEMPLATE)}: {error}") from error
    return tokenizer


def stop_at_its_end_token(model: Any, tokenizer: Any) -> None:
    """Training may have brought a new one, and peft saves no generation config."""
    if model.can_generate() and tokenizer.eos_token_id is not None:
        stated = model.generation_config.eos_token_id
        stops = [stated] if isinstance(stated, int) else list(stated or ())
        if tokenizer.eos_token_id not in stops:
            model.generation_config.eos_token_id = [tokenizer.eos_token_id, *stops]
