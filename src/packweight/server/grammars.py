"""Keeps an answer or a tool call to a JSON schema, with llguidance."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from packweight.errors import PackweightError

# Where any whitespace is allowed, a small model may write it for ever.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class Constraint(NamedTuple):
    kind: Literal["content", "call"]  # a call is {"name": ..., "arguments": ...}, whatever the model's own format
    matcher: LLMatcher
    after: str = ""  # it starts once the model has written this
    optional: bool = False  # the reply may end before that

    def forbidden(self) -> Tensor:
        bias = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)
        if self.matcher.is_error():
            raise PackweightError(f"the schema cannot be followed: {_first_line(self.matcher.get_error())}")
        return torch.from_numpy(bias == 0)

    def check_end(self) -> None:
        """llguidance also stops where it fails, as on a constant that spells a special token."""
        if self.matcher.is_error() or not self.matcher.is_accepting():
            raise PackweightError("the schema cannot be followed to its end; does it spell a special token?")


class Grammars:
    def __init__(self, tokenizer: Any, size: int, end_tokens: list[int]) -> None:
        self._arguments = tokenizer, max(size, len(tokenizer)), end_tokens or None
        self._tokens = len(tokenizer)

    @functools.cached_property
    def vocabulary(self) -> LLTokenizer:
        """It takes a second, which a server without schemas and logprobs is spared."""
        try:
            return llguidance.hf.from_tokenizer(*self._arguments)
        except ValueError as error:
            raise PackweightError(f"this model's tokenizer serves no schemas and no logprobs: {error}") from error

    def bytes_of(self, token: int) -> bytes:
        """A model's head may have spare rows beyond the tokenizer's tokens."""
        return self.vocabulary.decode_bytes([token]) if token < self._tokens else b""

    def for_json(self, schema: Mapping[str, Any]) -> LLMatcher:
        return self._matcher(f"start: {_rule(schema)}")

    def for_calls(self, parameters: Mapping[str, Mapping[str, Any]]) -> LLMatcher:
        """One call of any of these functions. Each schema stays the root of its own references."""
        heads = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in parameters)
        start = " | ".join(f'{head} arguments{number} "}}"' for number, head in enumerate(heads))
        schemas = ({"type": "object", **schema} for schema in parameters.values())
        rules = (f"arguments{number}: {_rule(schema)}" for number, schema in enumerate(schemas))
        return self._matcher("\n".join([f"start: {start}", *rules]))

    def _matcher(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            raise PackweightError(f"the JSON schema is invalid or not supported: {_first_line(matcher.get_error())}")
        return matcher


def _rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_LAYOUT})}"


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:300]
