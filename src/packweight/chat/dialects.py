"""How models mark their reasoning and their tool calls, as fields of transformers' response templates."""

import re
from typing import Any, NamedTuple

Field = dict[str, Any]


class Reasoning(NamedTuple):
    start: str
    end: str
    headers: str = ""  # a pattern for what stands between the parts of a reply
    answer_start: str = ""  # what the model would have to write to answer at once

    def field(self) -> Field:
        # Later in an answer, such a mark is the answer's own text.
        anchor = "" if self.headers else r"\A\s*"
        start, end = re.escape(self.start), re.escape(self.end)
        return {"open_pattern": rf"{anchor}{start}\s*", "close_pattern": rf"\s*{end}\s*"}


_HARMONY = Reasoning(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    r"<\|end\|>|<\|start\|>assistant|<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",
    "<|channel|>final<|message|>",
)
_REASONINGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<seed:think>", "</seed:think>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    Reasoning("<thought>", "</thought>"),
)


def reasoning_of(template: str, tokenizer: Any) -> Reasoning | None:
    if _HARMONY.answer_start in template:
        return _HARMONY
    known = template + "\n".join(tokenizer.get_added_vocab())
    return next((each for each in _REASONINGS if each.end in known), None)


class CallFormat(NamedTuple):
    field: Field
    start: str = ""  # the fixed text with which every call begins, if there is one
    wrappers: str = ""  # a pattern for what stands around the calls
    end: str = ""  # without which a call is cut short, although its arguments may parse


def _between(start: str, end: str, content: str = "json") -> CallFormat:
    closing = {"close_pattern": rf"{re.escape(end)}\s*"} if end else {}
    return CallFormat({"open_pattern": rf"\s*{re.escape(start)}", **closing, "content": content}, start)


def _named(opening: str, closing: str, content: str = "json", **arguments: Any) -> Field:
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    patterns = {"open_pattern": rf"\s*{opening}", "close_pattern": rf"{closing}\s*"}
    return patterns | {"content": content, "content_args": arguments, "transform": transform}


def _tagged(opening: str, end: str, argument: str, start: str, wrappers: str = "") -> CallFormat:
    return CallFormat(_named(opening, end, "xml-inline", tag_pattern=argument), start, wrappers, end)


_NAME = r"(?P<name>[\w.-]+)"
_FUNCTION = rf"\s*<function={_NAME}>"
# Models sometimes leave a value's end tag out.
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|(?=\n<parameter=)|</function>\s*\Z|\Z)"
CALL_FORMATS = {
    "hermes": _between("<tool_call>", "</tool_call>"),
    "qwen3_coder": _tagged(f"<tool_call>{_FUNCTION}", "</tool_call>", _PARAMETER, "<tool_call>"),
    "seed_oss": _tagged(f"<seed:tool_call>{_FUNCTION}", "</seed:tool_call>", _PARAMETER, "<seed:tool_call>"),
    "glm4": _tagged(
        rf"<tool_call>{_NAME}\s*(?=<)",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|(?=<arg_key>)|\Z)",
        "<tool_call>",
    ),
    "minimax": _tagged(
        f'<invoke name="{_NAME}">',
        "</invoke>",
        r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)(?:</parameter>|(?=<parameter name=)|\Z)',
        "<minimax:tool_call>",
        r"\s*</?minimax:tool_call>\s*",
    ),
    "gemma4": CallFormat(
        _named(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]),
        "<|tool_call>",
        r"<\|tool_response>",
    ),
    "harmony": CallFormat(
        _named(rf"(?:<\|channel\|>\w+ )?to=functions\.{_NAME}[^{{]*?<\|message\|>", r"<\|(?:call|end)\|>")
    ),
    "mistral": CallFormat(
        _named(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"), "[TOOL_CALLS]"
    ),
    "mistral_list": _between("[TOOL_CALLS]", ""),
    "deepseek": CallFormat(
        _named(
            # Possessive, or the older format's "function" would pass for the name before that has come.
            rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?+{_NAME}(?:<｜tool▁sep｜>|\s*```json)",  # noqa: RUF001
            r"(?:```)?<｜tool▁call▁end｜>",  # noqa: RUF001
        ),
        "<｜tool▁calls▁begin｜>",  # noqa: RUF001
        r"\s*<｜tool▁calls▁(?:begin|end)｜>",  # noqa: RUF001
    ),
    "lfm2": _between("<|tool_call_start|>", "<|tool_call_end|>", "python-call-list"),
    "nemotron": _between("<TOOLCALL>", "</TOOLCALL>"),
    "llama3": CallFormat({"open_pattern": r'\A\s*(?=\{\s*"(?:name|type)"\s*:)', "content": "json"}),
}
