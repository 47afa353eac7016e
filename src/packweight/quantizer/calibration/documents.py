"""The texts and chats in a calibration file. Of a large file, only excerpts from all over it are read."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from packweight.errors import PackweightError
from packweight.quantizer.text import decoded_lines, reading

Chat = list[dict[str, Any]]
Document = str | Chat

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def excerpts(text: str, count: int, size: int) -> list[Document]:
    if len(text) <= count * size:
        return [text]
    return [text[place : place + size] for place in (index * len(text) // count for index in range(count))]


def read_documents(path: Path, count: int, size: int) -> list[Document]:
    """From `count` places, with about `size` characters from each."""
    has_records = path.suffix.lower() in _JSON_LINES
    with reading(path) as file:
        length = path.stat().st_size
        # Only in UTF-8 can reading start anywhere.
        if length > 2 * count * size and json.detect_encoding(file.peek()).startswith("utf-8"):
            places = [index * length // count for index in range(count)]
            pieces = (_lines_at if has_records else _characters_at)(file, places, size)
            texts = ["".join(decoded_lines(io.BytesIO(piece), str(path))) for piece in pieces]
        else:
            texts = ["".join(decoded_lines(file, str(path)))]
    if not any(map(str.strip, texts)):
        raise PackweightError(f"{path} is empty; give a file with at least a few paragraphs of text")
    if has_records:
        return [_document(line, path) for text in texts for line in text.split("\n") if line.strip()]
    return list(texts) if len(texts) > 1 else excerpts(texts[0], count, size)


def _characters_at(file: IO[bytes], places: list[int], size: int) -> Iterator[bytes]:
    for place in places:
        file.seek(place)
        piece = file.read(size).lstrip(_CONTINUATION_BYTES)
        rest = file.read(3)
        yield piece + rest[: len(rest) - len(rest.lstrip(_CONTINUATION_BYTES))]


def _lines_at(file: IO[bytes], places: list[int], size: int) -> Iterator[bytes]:
    for place in places:
        if place > file.tell():
            file.seek(place - 1)
            file.readline()
        yield b"".join(file.readlines(size)).removeprefix(codecs.BOM_UTF8)


def _document(line: str, path: Path) -> Document:
    try:
        # An escape may name half of a surrogate pair, which no tokenizer takes.
        record = json.loads(json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        raise PackweightError(f"{path} is not JSON Lines, which has one whole value on each line: {line:.80}") from None
    match record:
        case {"messages": [_, *_] as turns} | {"conversations": [_, *_] as turns} | ([_, *_] as turns):
            if all(chat := [_message(turn) for turn in turns]):
                return chat
        case str(text) | {"text": str(text)}:
            return text
    raise PackweightError(
        f'a line of {path} should be a string, or have "text", or "messages" with a "role" and a "content" each: '
        f"{line:.80}"
    )


def _message(turn: Any) -> dict[str, Any]:
    """Empty for what is none."""
    match turn:
        case {"from": str(role), "value": str(text)}:
            return {"role": _SHAREGPT_ROLES.get(role, role), "content": text}
        case {"role": str(), "content": list(parts)}:
            texts = (part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))
            return turn | {"content": "".join(texts)}
        case {"role": str(), "content": str()}:
            return turn
        case {"role": str(), "tool_calls": list()}:
            return turn | {"content": ""}
    return {}
