"""One answer to a request: it chooses each token on the scheduler's thread, and reports what the tokens say."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from packweight.chat.prompts import Prompt
from packweight.chat.replies import Detokenizer, Piece, ReplyParser, calls_in
from packweight.engine.sampler import BatchSampler
from packweight.server.grammars import Constraint

Finish = Literal["stop", "length", "tool_calls"]


class Update(NamedTuple):
    choice: int
    pieces: list[Piece]
    logprobs: list[tuple[int, float]]  # of the chosen token, and then of the likeliest ones
    finish: Finish | None


@dataclass(frozen=True)
class Rules:
    """What all choices of a request share."""

    end_tokens: Sequence[int]
    suppressed: Sequence[int] = ()
    stop: Sequence[str] = ()
    bias: dict[int, float] = field(default_factory=dict)
    alternatives: int | None = None  # for each token's logprob. None for no logprobs
    one_call: bool = False
    processors: Callable[[int], Any] = lambda length: ()  # transformers', for a prompt of this length


class _StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.found = stops, "", False

    def feed(self, text: str) -> str:
        """The text that is sure to come before any stop string."""
        text = self.held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(starts)]
        sizes = (n for stop in self._stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        cut = len(text) - max(sizes, default=0)
        self.held = text[cut:]
        return text[:cut]


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        limit: int,
        rules: Rules,
        sampler: BatchSampler,
        reader: tuple[Detokenizer, ReplyParser],
        constraint: Constraint | None,
    ) -> None:
        self.prompt, self.tokens, self.cancelled = prompt, list(prompt.ids), False
        self.reused: int | None = None
        self.report: Callable[[Update | Exception], Any] = lambda _: None
        self._index, self._limit, self._rules, self._sampler = index, limit, rules, sampler
        self._detokenizer, self._parser = reader
        self._constraint, self._stops = constraint, _StopStrings(rules.stop)
        self._processors = rules.processors(len(prompt.ids))
        self._is_constrained = bool(constraint and not constraint.after)
        self._recent, self._call, self._has_calls = "", "", False
        if self._is_constrained:
            self._parser.finish()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.ids)

    def fail(self, error: Exception) -> None:
        self.report(error)

    def advance(self, logits: Tensor) -> bool:
        token, logprobs = self._choose(logits)
        self.tokens.append(token)
        has_ended = token in self._rules.end_tokens
        pieces = [] if has_ended else self._read(token)
        if self._constraint and self._is_constrained and (has_ended or self._constraint.matcher.is_stopped()):
            self._constraint.check_end()
            has_ended = True
        is_last = has_ended or self.generated == self._limit
        pieces = self._until_stop([*pieces, *(self._rest(has_ended) if is_last else [])], is_last)
        has_ended |= self._stops.found or (self._has_calls and self._rules.one_call)
        finish: Finish | None = "length" if is_last else None
        if has_ended:
            finish = "tool_calls" if self._has_calls else "stop"
        self.report(Update(self._index, pieces, [] if token in self._rules.end_tokens else logprobs, finish))
        return finish is None

    def _choose(self, logits: Tensor) -> tuple[int, list[tuple[int, float]]]:
        rules, constraint, suppressed = self._rules, self._constraint, list(self._rules.suppressed)
        logprobs = None if rules.alternatives is None else logits[0].log_softmax(0)
        for process in () if self._is_constrained else self._processors:
            logits = process(torch.tensor([self.tokens], device=logits.device), logits)
        if rules.bias:
            logits[0, list(rules.bias)] += logits.new_tensor(list(rules.bias.values()))
        if constraint and self._is_constrained:
            forbidden = constraint.forbidden()[: logits.shape[1]]
            logits.masked_fill_(forbidden.to(logits.device), -torch.inf)
        elif constraint and not constraint.optional:
            suppressed += rules.end_tokens
        (token,) = self._sampler.choose(logits, [0], suppressed)
        if logprobs is None:
            return token, []
        tokens = [token, *logprobs.topk(rules.alternatives or 0).indices.tolist()]
        return token, list(zip(tokens, logprobs[tokens].nan_to_num(-9999, 0, -9999).tolist(), strict=True))

    def _read(self, token: int) -> list[Piece]:
        text, constraint = self._detokenizer.feed(token), self._constraint
        if constraint and self._is_constrained:
            constraint.matcher.consume_token(token)
            return self._constrained(text)
        pieces = self._parser.feed(text)
        if constraint:
            self._recent = self._recent[1 - len(constraint.after) :] + text
            if constraint.after in self._recent and not (constraint.optional and self._parser.is_reasoning):
                self._is_constrained, rest = True, self._parser.finish()
                pieces += [] if constraint.optional else rest  # which would be the start of the call
        return pieces

    def _constrained(self, text: str) -> list[Piece]:
        if self._constraint and self._constraint.kind == "call":
            self._call += text
            return []
        return self._parser.feed(text)

    def _rest(self, is_whole: bool) -> list[Piece]:
        text = self._detokenizer.feed(None)
        pieces = self._constrained(text) if self._is_constrained else [*self._parser.feed(text), *self._parser.finish()]
        if self._call:
            pieces += calls_in(json.loads(self._call)) if is_whole else [Piece("content", self._call)]
        return pieces

    def _until_stop(self, pieces: list[Piece], is_last: bool) -> list[Piece]:
        kept = []
        for piece in pieces:
            if self._stops.found or (self._has_calls and self._rules.one_call):
                break
            self._has_calls |= piece.kind == "call"
            kept.append(piece._replace(text=self._stops.feed(piece.text)) if piece.kind == "content" else piece)
        if is_last or (self._has_calls and self._rules.one_call):
            kept.append(Piece("content", self._stops.held))
        return [piece for piece in kept if piece.text or piece.name]
