"""The text that users give for evaluation and calibration."""

import json
from pathlib import Path
from typing import Any

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError


def read_text(path: str | Path) -> str:
    """The file's text, whichever Unicode encoding, byte order mark and line endings it was saved with."""
    try:
        # Despite its home, the detection is not particular to JSON: it tells UTF-8, UTF-16 and UTF-32 apart.
        data = user_path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PackweightError(f"cannot read the text file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PackweightError(f"{path} is not Unicode text (see byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise PackweightError(f"{path} holds zero bytes, so it is not text; give a plain text file in UTF-8")
    if not text.strip():
        raise PackweightError(f"{path} is empty; give a file with at least a few paragraphs of text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def start_tokens(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before any text, if any. A model trained with one predicts badly without."""
    return [first for first in tokenizer.encode("a")[:1] if first == tokenizer.bos_token_id]
