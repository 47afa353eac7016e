"""What the choices report, in the shapes of OpenAI's responses: whole, or as the chunks of a stream."""

import secrets
import string
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from packweight.server.choices import Choice, Update
from packweight.server.grammars import Grammars

Json = dict[str, Any]


def _identifier(size: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(size))


class TextResponse:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, choices: list[Choice], n: int, logprobs: Grammars | None) -> None:
        self._head = {"id": f"{self.prefix}-{_identifier(24)}", "created": int(time.time()), "model": model}
        self._choices, self._n, self._logprobs = choices, n, logprobs
        self._counts: Counter[int] = Counter()  # for each choice: of characters here, and of calls in a chat

    def opening(self) -> Iterator[Json]:
        yield from ()

    def chunk(self, update: Update) -> Json | None:
        if update.pieces or update.logprobs or update.finish:
            return self._chunk([self._choice([update], streams=True)])
        return None

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def whole(self, updates: list[Update]) -> Json:
        own = ([each for each in updates if each.choice == index] for index in range(len(self._choices)))
        choices = [self._choice(each, streams=False) for each in own]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _choice(self, updates: list[Update], streams: bool) -> Json:
        index, scored = updates[0].choice, [each.logprobs for each in updates if each.logprobs]
        logprobs = self._scores(index, [list(map(self._token, each)) for each in scored]) if self._logprobs else None
        return {
            "index": index,
            **self._said(updates, streams),
            "logprobs": logprobs,
            "finish_reason": updates[-1].finish,
        }

    def _said(self, updates: list[Update], streams: bool) -> Json:
        return {"text": "".join(piece.text for update in updates for piece in update.pieces)}

    def _token(self, scored: tuple[int, float]) -> Json:
        assert self._logprobs
        data = self._logprobs.bytes_of(scored[0])
        return {"token": data.decode(errors="backslashreplace"), "logprob": scored[1], "bytes": list(data)}

    def _scores(self, index: int, scored: list[list[Json]]) -> Json:
        offsets = []
        for chosen, *_ in scored:
            offsets.append(self._counts[index])
            self._counts[index] += len(chosen["token"])
        return {
            "tokens": [each[0]["token"] for each in scored],
            "token_logprobs": [each[0]["logprob"] for each in scored],
            "top_logprobs": [{token["token"]: token["logprob"] for token in (*each[1:], each[0])} for each in scored],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        firsts = self._choices[:: self._n]
        prompt, completion = sum(len(each.prompt.ids) for each in firsts), sum(each.generated for each in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused or 0 for each in firsts)},
        }


class ChatResponse(TextResponse):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        for index in range(len(self._choices)):
            yield self._chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _said(self, updates: list[Update], streams: bool) -> Json:
        pieces, index = [piece for update in updates for piece in update.pieces], updates[0].choice
        calls = []
        for piece in (piece for piece in pieces if piece.kind == "call"):
            function = {"name": piece.name, "arguments": piece.text}
            # Mistral's templates take no other form of id.
            call = {"id": _identifier(9), "type": "function", "function": function}
            calls.append(call | ({"index": self._counts[index]} if streams else {}))
            self._counts[index] += 1
        content, reasoning = ("".join(p.text for p in pieces if p.kind == kind) for kind in ("content", "reasoning"))
        parts = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        parts = {name: value for name, value in parts.items() if value}
        return (
            {"delta": parts}
            if streams
            else {"message": {"role": "assistant", "content": None if calls else ""} | parts}
        )

    def _scores(self, index: int, scored: list[list[Json]]) -> Json:
        return {"content": [chosen | {"top_logprobs": others} for chosen, *others in scored]}
