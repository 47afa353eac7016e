"""The vocabulary and special tokens that a GGUF file lists."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from packweight.errors import PackweightError

PREFIX = "tokenizer.ggml."
SPACE = "\u2581"  # how SentencePiece writes a space

# Where a file does not say.
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102},
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]
    scores: list[float]

    @classmethod
    def read(cls, metadata: dict[str, Any]) -> "Vocabulary":
        tokens = list_of(metadata, "tokens", str)
        types = list_of(metadata, "token_type", int) or [TokenType.NORMAL.value] * len(tokens)
        scores = list_of(metadata, "scores", int, float) or [0.0] * len(tokens)
        if not tokens or not len(tokens) == len(types) == len(scores):
            raise PackweightError(f"it lists {len(tokens)} tokens, {len(types)} token types and {len(scores)} scores")
        return cls(tokens, types, scores)


def list_of(metadata: dict[str, Any], key: str, *kinds: type) -> list[Any]:
    values = metadata.get(PREFIX + key, [])
    # The items of a GGUF array have one type.
    if not isinstance(values, list) or (values and not isinstance(values[0], kinds)):
        raise PackweightError(f"{PREFIX + key} is not a list of {kinds[-1].__name__}")
    return values


def token_id(metadata: dict[str, Any], role: str, vocabulary_size: int) -> int | None:
    """Converters write an absent token as -1, or as its unsigned form."""
    number = metadata.get(f"{PREFIX}{role}_token_id")
    return number if type(number) is int and 0 <= number < vocabulary_size else None


def tokenizer_kind(metadata: dict[str, Any]) -> str:
    kind = str(metadata.get(PREFIX + "model", "none"))
    if kind in ("llama", "gpt2") and metadata.get(PREFIX + "pre") == "gemma4":  # as Ollama writes it
        return "gemma4"
    return "none" if kind == "no_vocab" else kind


def with_usual_ids(metadata: dict[str, Any]) -> dict[str, Any]:
    usual = _USUAL_IDS.get(tokenizer_kind(metadata), {})
    if tokenizer_kind(metadata) == "bert" and PREFIX + "cls_token_id" in metadata:  # as early converters name it
        usual = usual | {"bos": metadata[PREFIX + "cls_token_id"]}
    return {f"{PREFIX}{role}_token_id": number for role, number in usual.items()} | metadata


def word_piece(token: str, kind: int) -> str:
    """GGUF marks the start of a word with a space, where WordPiece marks the rest of it with ##."""
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    is_marker = token.startswith("[") and token.endswith("]")  # early converters leave all of these as they are
    return token if kind != TokenType.NORMAL or is_marker else "##" + token


def stored_word_piece(token: str) -> str:
    return token[2:] if token.startswith("##") else SPACE + token
