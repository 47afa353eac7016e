"""The text that users give in files and on standard input."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError


def decoded_lines(stream: Any, name: str) -> Iterator[str]:
    """The lines of a binary stream as they arrive, whichever Unicode encoding, byte order mark and line ends it has."""
    first, rest = stream.read1(), ""
    # Despite its home, the detection is not particular to JSON: it tells UTF-8, UTF-16 and UTF-32 apart.
    texts = codecs.iterdecode(itertools.chain([first], iter(stream.read1, b"")), json.detect_encoding(first))
    try:
        for text in texts:
            if "\0" in text:
                raise PackweightError(f"{name} holds zero bytes, so it is not text; give plain text in UTF-8")
            *lines, rest = re.split(r"\r?\n|\r(?=.)", rest + text)
            yield from (f"{line}\n" for line in lines)
    except UnicodeDecodeError as error:
        raise PackweightError(f"{name} is not Unicode text; save it as UTF-8") from error
    yield rest.replace("\r", "\n")


@contextmanager
def reading(path: str | Path) -> Iterator[BufferedReader]:
    try:
        with user_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise PackweightError(f"cannot read the text file {path}: {error.strerror}") from error


def read_text(path: str | Path) -> str:
    with reading(path) as file:
        text = "".join(decoded_lines(file, str(path)))
    if not text.strip():
        raise PackweightError(f"{path} is empty; give a file with at least a few paragraphs of text")
    return text


def start_tokens(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before any text, if any. A model trained with one predicts badly without."""
    return [first for first in tokenizer.encode("a")[:1] if first == tokenizer.bos_token_id]
