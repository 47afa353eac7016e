"""Reads a reply token by token into reasoning, content and tool calls, with transformers' response parser."""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from packweight.chat.dialects import CALL_FORMATS, CallFormat, Reasoning
from packweight.chat.prompts import Prompter, shared_length
from packweight.errors import PackweightError


class Piece(NamedTuple):
    kind: Literal["content", "reasoning", "call"]
    text: str  # of a call, its arguments as JSON
    name: str = ""  # of the function


class Detokenizer:
    """A token's text depends on those before it, and a character may take several."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), marks: str = "") -> None:
        """Special tokens are left out, except for those that `marks` names."""
        special = (each for each in tokenizer.added_tokens_decoder.items() if each[1].special)
        self._skipped = {number for number, token in special if len(token.content) < 3 or token.content not in marks}
        self._tokenizer, self._ids = tokenizer, [token for token in before[-8:] if token not in self._skipped]
        self._given = len(self._ids)

    def feed(self, token: int | None) -> str:
        """None ends the text."""
        self._ids += [] if token is None or token in self._skipped else [token]
        old, new = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._ids[: self._given], self._ids)
        )
        if token is not None and (len(new) <= len(old) or new.endswith("\ufffd")):
            return ""
        self._ids = self._ids[self._given :]
        self._given = len(self._ids)
        return new[len(old) :]


class ReplyParser:
    """Without a `reasoning` or a `calls` format, all is content."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int] = (),
        reasoning: Reasoning | None = None,
        calls: CallFormat | None = None,
        tools: Any = None,
    ) -> None:
        fields: dict[str, Any] = {"reasoning": reasoning.field()} if reasoning else {}
        fields |= {"calls": calls.field | {"repeats": True}} if calls else {}
        between = "|".join(filter(None, (reasoning and reasoning.headers, calls and calls.wrappers)))
        content = {"close_pattern": between} if between else {}
        template = {"start_anchor_pattern": r"\A", "fields": fields | {"content": content}}
        # Many templates begin the reasoning themselves.
        self.is_reasoning = bool(reasoning and tokenizer.decode(prompt[-16:]).rstrip().endswith(reasoning.start))
        prefix = reasoning.start if reasoning and self.is_reasoning else ""
        tools = tools and list(map(_with_plain_types, tools))
        self._parser: Any = tokenizer.get_response_parser(template, prefix=prefix, tools=tools) if fields else None
        self.marks = str([*fields.values(), between]).replace("\\", "") if fields else ""
        self._unread = ""  # of the call that is being written
        self._call_end = calls.end if calls else ""

    def feed(self, text: str) -> list[Piece]:
        if self._parser is None:
            return [Piece("content", text)] if text else []
        return self._read(lambda: self._parser.feed(text), text) if text else []

    def finish(self) -> list[Piece]:
        """What follows is content."""
        pieces = [] if self._parser is None else self._read(lambda: self._parser.finalize()[1], "")
        self._parser, self.is_reasoning = None, False
        return pieces

    def _read(self, parse: Any, text: str) -> list[Piece]:
        self._unread += text
        pieces: list[Piece] = []
        try:
            for event in parse():
                pieces += self._pieces(event)
        except ValueError:  # a broken call is handed over as the text that it is
            self._parser = None
            pieces.append(Piece("content", self._unread))
        return pieces

    def _pieces(self, event: dict[str, Any]) -> Iterator[Piece]:
        kind, field = event["type"], event["field"]
        self.is_reasoning = field == "reasoning" and kind != "region_close"
        if field != "calls" and kind == "region_chunk" and event["text"]:
            self._unread = self._unread.partition(event["text"])[2]
            yield Piece(field, event["text"])
        elif field == "calls" and kind == "region_close":
            if self._call_end not in self._unread:
                raise ValueError("a call is cut short")
            yield from calls_in(event["value"])
            self._unread = self._unread.partition(self._call_end)[2] if self._call_end else ""


def _with_plain_types(tool: Any) -> dict[str, Any]:
    """The parser casts an argument to the type in its schema, but follows no reference to find that."""
    root = tool["function"].get("parameters", {})
    properties = root.get("properties")
    schemas = properties.items() if isinstance(properties, dict) else ()
    plain = {name: {"anyOf": list(_alternatives(schema, root, set()))} for name, schema in schemas}
    return {"type": "function", "function": {"name": tool["function"]["name"], "parameters": {"properties": plain}}}


def _alternatives(schema: Any, root: Any, followed: set[str]) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield {key: schema[key] for key in ("type", "nullable") if key in schema}
    for choices in map(schema.get, ("anyOf", "oneOf", "allOf")):
        for choice in choices if isinstance(choices, list) else ():
            yield from _alternatives(choice, root, followed)
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _alternatives(target, root, followed)


def calls_in(value: Any) -> list[Piece]:
    """Raises ValueError for what is no call and no list of calls."""
    pieces = []
    for call in value if isinstance(value, list) else [value]:
        call = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("a call has no name")
        arguments = call.get("arguments", call.get("parameters", {}))
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        pieces.append(Piece("call", text, call["name"]))
    return pieces


def find_call_format(prompter: Prompter, reasoning: Reasoning | None, end_tokens: Collection[int]) -> CallFormat | None:
    """The one that reads back a call as the model's own template writes it."""
    arguments = {"city": "Lima Norte", "days": 3}
    properties = {key: {"type": kind, "description": key} for key, kind in (("city", "string"), ("days", "integer"))}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [{"type": "function", "function": {"name": "get_weather", "description": "Rain?", "parameters": schema}}]
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    messages: Any = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        asked, answered = prompter.chat(messages[:1], tools).ids, prompter.chat(messages, tools, answer=False).ids
    except PackweightError:
        return None
    reply = answered[shared_length(asked, answered) :]
    reply = reply[: next((place for place, token in enumerate(reply) if token in end_tokens), None)]
    tokenizer = prompter.tokenizer
    stated = (tokenizer.response_template or {}).get("fields", {}).get("tool_calls")
    for format in (*CALL_FORMATS.values(), *([CallFormat(stated)] if stated else [])):
        parser = ReplyParser(tokenizer, (), reasoning, format, tools)
        detokenizer = Detokenizer(tokenizer, marks=parser.marks)
        pieces = [*parser.feed("".join(map(detokenizer.feed, [*reply, None]))), *parser.finish()]
        if Piece("call", json.dumps(arguments), "get_weather") in pieces:
            return format
    return None
