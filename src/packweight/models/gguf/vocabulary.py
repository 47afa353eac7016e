"""The vocabulary and special tokens that a GGUF file lists."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from packweight.errors import PackweightError

PREFIX = "tokenizer.ggml."
SPACE = "\u2581"  # how SentencePiece writes a space

# Files often name one end token, though the model ends its turns with another of these.
# fmt: off
_ENDS_OF_TURN = frozenset({
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
    "<end_of_turn>", "<turn|>", "<|return|>", "<|call|>", "<|user|>", "<|observation|>",
})
# fmt: on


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

    def ids(self) -> dict[str, int]:
        """Where a text is listed twice, its first number."""
        return dict(zip(reversed(self.tokens), reversed(range(len(self.tokens))), strict=True))

    def of_type(self, *types: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.types, strict=True) if kind in types and token]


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


def stop_tokens(metadata: dict[str, Any], vocabulary_size: int) -> list[int]:
    stated = [token_id(metadata, role, vocabulary_size) for role in ("eos", "eot", "eom")]
    tokens = list_of(metadata, "tokens", str)[:vocabulary_size]
    known = {token: number for number, token in enumerate(tokens) if token in _ENDS_OF_TURN}
    if "<|return|>" in known:  # in gpt-oss, <|end|> closes the reasoning, and the answer follows it
        known.pop("<|end|>", None)
    return [number for number in dict.fromkeys([*stated, *known.values()]) if number is not None]
