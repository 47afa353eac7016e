"""A chat template gets a bound on its time and memory."""

import sys

import pytest
from tiny_chat import chat_tokenizer

import packweight as pw
from packweight.chat import prompts
from packweight.chat.prompts import Prompter

TEMPLATE = (
    "{% set text = messages[0].content %}{% if text == 'memory' %}{{ text * 10**9 }}"
    "{% elif text == 'time' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% elif text == 'error' %}{{ raise_exception('no thanks') }}{% endif %}{{ text }}"
)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")
def test_a_template_that_runs_away_is_stopped_and_the_next_prompt_is_made(monkeypatch):
    with Prompter(chat_tokenizer(TEMPLATE)) as prompter:
        for text, problem in (("memory", "2 GiB"), ("error", "no thanks"), ("time", "took more than")):
            with monkeypatch.context() as patch, pytest.raises(pw.PackweightError, match=problem):
                patch.setattr(prompts, "SECONDS", 0.3 if text == "time" else 60)
                prompter.chat([{"role": "user", "content": text}])
        assert prompter.tokenizer.decode(prompter.chat([{"role": "user", "content": "fine"}]).ids) == "fine"
