"""Replies in each family's marks, as their own templates write them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_chat import chat_tokenizer

from packweight.chat.dialects import CALL_FORMATS, reasoning_of
from packweight.chat.replies import Detokenizer, ReplyParser

TOKENIZER = chat_tokenizer()
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}}}]
_JSON = '{"n": 3, "s": "a b"}'
_XML = "<function=f>\n<parameter=n>\n3\n</parameter>\n<parameter=s>\na b\n</parameter>\n</function>\n"
_DEEPSEEK = f"<|tool▁calls▁begin|><|tool▁call▁begin|>f<|tool▁sep|>{_JSON}<|tool▁call▁end|><|tool▁calls▁end|>"
CALLS = {
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {_JSON}}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n{_XML}</tool_call>",
    "seed_oss": f"<seed:tool_call>\n{_XML}</seed:tool_call>",
    "glm4": "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>3</arg_value><arg_key>s</arg_key><arg_value>a b</arg_value>"
    "</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="n">3</parameter>\n'
    '<parameter name="s">a b</parameter>\n</invoke>\n</minimax:tool_call>',
    "gemma4": '<|tool_call>call:f{n:3,s:<|"|>a b<|"|>}<tool_call|><|tool_response>',
    "harmony": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{_JSON}",
    "mistral": f"[TOOL_CALLS]f[ARGS]{_JSON}",
    "mistral_list": f'[TOOL_CALLS][{{"name": "f", "arguments": {_JSON}}}]',
    "deepseek": _DEEPSEEK.replace("|", "\uff5c"),
    "lfm2": '<|tool_call_start|>[f(n=3, s="a b")]<|tool_call_end|>',
    "nemotron": f'<TOOLCALL>[{{"name": "f", "arguments": {_JSON}}}]</TOOLCALL>',
    "llama3": f'{{"name": "f", "parameters": {_JSON}}}',
}


def read(parser, parts):
    pieces = [piece for part in parts for piece in parser.feed(part)] + parser.finish()
    texts = {kind: "".join(each.text for each in pieces if each.kind == kind) for kind in ("reasoning", "content")}
    return texts | {"calls": [(each.name, json.loads(each.text)) for each in pieces if each.kind == "call"]}


@pytest.mark.parametrize("name", CALL_FORMATS)
@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["letters", "whole"])
def test_a_call_is_read_however_it_is_cut(name, cut):
    parser = ReplyParser(TOKENIZER, (), None, CALL_FORMATS[name], TOOLS)
    assert read(parser, cut(CALLS[name])) == {"reasoning": "", "content": "", "calls": [("f", {"n": 3, "s": "a b"})]}


@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["letters", "whole"])
@pytest.mark.parametrize("calls", [None, "harmony"])
def test_the_channels_of_gpt_oss_come_apart(cut, calls):
    reasoning = reasoning_of("<|channel|>final<|message|>", TOKENIZER)
    start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    parser = ReplyParser(TOKENIZER, (), reasoning, CALL_FORMATS.get(calls), TOOLS)
    got = read(parser, cut(start + (CALLS[calls] if calls else "<|channel|>final<|message|>A <b> c")))
    assert (got["reasoning"], got["content"], len(got["calls"])) == ("Hm.", "" if calls else "A <b> c", bool(calls))


@given(st.lists(st.integers(0, 261), max_size=30))
def test_the_pieces_of_a_text_add_up_to_it(ids):
    text = "".join(map(Detokenizer(TOKENIZER).feed, [*ids, None]))
    assert text == TOKENIZER.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_call_that_is_cut_short_is_no_call(name):
    text = CALLS[name].partition("a b")[0] + "a"
    got = read(ReplyParser(TOKENIZER, (), None, CALL_FORMATS[name], TOOLS), text)
    assert got["calls"] == [] and got["content"] == text


@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["letters", "whole"])
def test_whole_calls_before_one_that_is_cut_short_are_kept(cut):
    whole = CALLS["qwen3_coder"]
    got = read(ReplyParser(TOKENIZER, (), None, CALL_FORMATS["qwen3_coder"], TOOLS), cut(whole * 2 + whole[:50]))
    assert (len(got["calls"]), got["content"]) == (2, whole[:50])


def test_the_older_calls_of_deepseek_are_read_as_they_come():
    text = CALLS["deepseek"].replace(">f<", ">function<").replace(_JSON, f"f\n```json\n{_JSON}\n```")
    assert read(ReplyParser(TOKENIZER, (), None, CALL_FORMATS["deepseek"], TOOLS), text)["calls"] == [
        ("f", {"n": 3, "s": "a b"})
    ]


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/N"}, {"anyOf": [{"$ref": "#/$defs/N"}, {"type": "null"}]}, {"$ref": "#/$defs/Loop"}]
)
def test_an_argument_in_tags_gets_the_type_that_its_schema_refers_to(schema):
    named = {"N": {"type": "integer"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/N"}]}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"n": schema}, "$defs": named}}}]
    parser = ReplyParser(TOKENIZER, (), None, CALL_FORMATS["qwen3_coder"], tools)
    assert read(parser, CALLS["qwen3_coder"])["calls"] == [("f", {"n": 3, "s": "a b"})]


@pytest.mark.parametrize(("name", "tag"), [("qwen3_coder", "</parameter>\n"), ("glm4", "</arg_value>")])
def test_a_missing_end_tag_loses_no_argument(name, tag):
    parser = ReplyParser(TOKENIZER, (), None, CALL_FORMATS[name], TOOLS)
    assert read(parser, CALLS[name].replace(tag, ""))["calls"] == [("f", {"n": 3, "s": "a b"})]
