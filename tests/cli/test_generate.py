import re

import pytest
import torch
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from support import DATA
from tiny_chat import chat_model, chat_tokenizer

import packweight as pw
from packweight.cli.input import typed_turns

LLAMA = DATA / "gguf/models/llama.gguf"


def continuation(tiny, text, count, model=None):
    ids = torch.tensor([tiny.tokenizer.encode(text)])
    output = (model or tiny.model).generate(ids, max_new_tokens=count, do_sample=False)
    return tiny.tokenizer.decode(output[0, ids.shape[1] :])


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], "[user]Hi[assistant]"),
        (["--system", "Be brief"], "[system]Be brief[user]Hi[assistant]"),
        (["--raw"], "Hi"),
        (["--temperature", "0", "--no-fused"], "[user]Hi[assistant]"),
    ],
)
def test_stdout_holds_only_the_answer_that_transformers_gives(run, tiny, flags, text):
    result = run("generate", tiny.path, "--prompt", "Hi", "-n", 8, "--exact", *flags)
    assert (result.status, result.out) == (0, continuation(tiny, text, 8) + "\n")
    assert re.search(rf"prompt: {len(text)} tokens at [\d.]+ tokens/s; new: 8 at [\d.]+ tokens/s", result.err)


@pytest.mark.parametrize("piped", [b"Once\nupon", b"\xef\xbb\xbfOnce\r\nupon", "Once\rupon".encode("utf-16")])
def test_the_prompt_can_come_from_standard_input(run, tiny, piped):
    result = run("generate", tiny.path, "-p", "-", "--raw", "-n", 4, "--exact", stdin=piped)
    assert result.out == continuation(tiny, "Once\nupon", 4) + "\n"
    assert "prompt: 9 tokens" in result.err


@pytest.mark.parametrize("command", [["generate", "-p", "-"], ["chat"]])
def test_standard_input_in_a_code_page_is_refused(refusal, tiny, command):
    assert "not Unicode text" in refusal(*command, tiny.path, stdin="Café\n".encode("cp1252"), errors="surrogateescape")


@pytest.mark.parametrize(("prompt", "message"), [("", "empty"), (" \n", "empty"), ("Caf\udce9", "no text")])
def test_an_empty_or_garbled_prompt_is_refused(refusal, tiny, prompt, message):
    assert message in refusal("generate", tiny.path, "-p", prompt)


def test_reasoning_is_switched_and_shown_apart(run, refusal, tiny, tmp_path, monkeypatch):
    pw.save(chat_model(), tmp_path / "x.gguf", tokenizer=(tokenizer := chat_tokenizer()))
    prompts = []

    def generate(self, ids, images, streamer, **options):
        prompts.append(tokenizer.decode(ids[0]))
        reply = torch.tensor([tokenizer.encode("Hm.\n</think>\n\nYes." if "<think>" in prompts[-1] else "No.")])
        for tokens in (ids, *reply[0]):
            streamer.put(tokens)
        streamer.end()
        return reply

    monkeypatch.setattr("packweight.models.continuation.Continuation.generate", generate)
    result = run("chat", tmp_path / "x.gguf", "--think", stdin=b"a\n/thinking off\nb\n")
    assert result.out == "Yes.\nNo.\n" and "Thinking:\nHm.\n" in result.err
    assert prompts[1].endswith("assistant\nYes.<|end|><|start|>user\nb<|end|><|start|>assistant\n")
    assert "no switch" in refusal("generate", tiny.path, "-p", "a", "--no-think")


def test_a_paste_is_one_turn(monkeypatch):
    monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\x1b[200~a\r  b\x1b[201~\roops\x03c\x1b\rd\r\x04")
        assert list(typed_turns()) == ["a\n  b", "c\nd"]


def test_a_seed_repeats_the_sample(run, tiny):
    first, again, different = (
        run("generate", tiny.path, "-p", "Hi", "-n", 12, "--temperature", 1.5, "--top-p", 0.95, "--seed", seed).out
        for seed in (1, 1, 2)
    )
    assert first == again != different


def test_quantizing_while_loading(run, tiny):
    model = pw.from_pretrained(tiny.path)
    pw.quantize_model(model, "q4_0")
    with pw.precision("exact"):
        expected = continuation(tiny, "Hi", 24, model)
    assert expected != continuation(tiny, "Hi", 24)
    assert (
        run("generate", tiny.path, "-p", "Hi", "--raw", "-n", 24, "--exact", "--format", "Q4_0").out == expected + "\n"
    )


def test_generation_stops_where_the_context_ends(run, tiny):
    assert re.search("new: 3 .*the context is full", run("generate", tiny.path, "-p", "x" * 125, "--raw").err)


def test_a_model_without_a_template_continues_the_prompt(run, refusal):
    result = run("generate", LLAMA, "-p", "Hi", "-n", 2)
    assert result.status == 0
    assert "no chat template" in result.err
    assert "no chat template" in refusal("chat", LLAMA)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--raw", "--system", "x"], "--system"),
        (["--bits", 4], "--bits needs a format"),
        (["--format", "q9"], "q9"),
        (["--device", "gpu"], "unknown device"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--temperature", "inf"], "--temperature"),
        (["--repetition-penalty", 0], "--repetition-penalty"),
        (["--raw", "-p", ""], "empty"),
        (["-p", "x" * 200], "context holds 128"),
    ],
)
def test_bad_options_are_refused(refusal, tiny, flags, message):
    assert message in refusal("generate", tiny.path, "-p", "Hi", *flags)


@pytest.mark.parametrize("leave", [b"/exit", b"/quit"])
def test_chat_remembers_the_turns_and_keeps_their_cache(run, tiny, leave):
    result = run("chat", tiny.path, "-n", 6, "--exact", stdin=b"One\n\n/help\nTwo\n/clear\nOne\n%s\nThree\n" % leave)
    first = continuation(tiny, "[user]One[assistant]", 6)
    second = continuation(tiny, f"[user]One[assistant]{first}[user]Two[assistant]", 6)
    assert result.out.splitlines() == [first, second, first]
    assert re.findall(r"and (\d+) cached", result.err) == ["25", "19"]
    assert "/clear starts again" in result.err


@pytest.mark.hub
def test_a_real_model_answers_after_quantizing(run):
    arguments = ["--prompt", "What is the capital of France?", "--format", "q8_0", "-n", 10]
    assert "Paris" in run("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", *arguments).out


def test_the_path_in_use_is_shown(run):
    with pw.fused_step(False):
        ordinary = pw.execution_path(pw.from_pretrained(LLAMA))
    assert ordinary in run("generate", LLAMA, "-p", "Hi", "-n", 1, "--no-fused").err
    assert pw.execution_path(pw.from_pretrained(LLAMA)) in run("generate", LLAMA, "-p", "Hi", "-n", 1).err
