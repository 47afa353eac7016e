"""That the command runs and reports. Nothing here depends on a speed."""

import json

import pytest
import torch
from support import DATA
from tiny_models import tiny_model

from packweight import kernels
from packweight.benchmarks import child
from packweight.benchmarks.workload import some_tokens
from packweight.cli.bench import training

MODELS = DATA / "gguf/models"
SHORT = ["--prompt-tokens", 8, "--new-tokens", 2, "--depth", 4, "--batch", 2, "--rounds", 2]
TRAIN = ["--train", "--train-tokens", 16, "--rounds", 1]

pytestmark = pytest.mark.usefixtures("small_benchmarks")
needs_llama_cpp = pytest.mark.skipif(not child.has_llama_cpp(), reason="llama-cpp-python is not installed")


def test_a_model_alone(run, monkeypatch):
    monkeypatch.setattr(child, "has_llama_cpp", lambda: False)
    result = run("bench", MODELS / "llama.gguf", *SHORT)
    assert "pip install llama-cpp-python" in result.err
    assert "generate 2, depth 4, batch 2 (tokens/s)" in result.out
    assert "llama.cpp" not in result.out


@needs_llama_cpp
def test_a_model_beside_llama_cpp(run):
    result = json.loads(run("bench", MODELS / "llama.gguf", *SHORT, "--json").out)
    assert min(*result["prompt"].values(), *result["generation"].values()) > 0
    assert result["peer"]["file"] == str(MODELS / "llama.gguf")


@needs_llama_cpp
def test_a_file_that_llama_cpp_cannot_run(refusal):
    assert "--alone" in refusal("bench", MODELS / "llama.gguf", *SHORT, "--peer", DATA / "gguf/files/bf16.gguf")


def test_the_kernel_table(run):
    lines = run("bench", "--types", "Q4_K,higgs3", "--rounds", 1).out.splitlines()
    assert [line.split()[0] for line in lines[3:-1]] == ["type", "q4_k", "higgs3_p1", "higgs3_p2", "dense"]
    assert lines[4].endswith("x") == child.has_llama_cpp()
    assert "dequantize and loop" in lines[-1]


def test_the_check_passes_on_this_machine(run):
    result = run("bench", "--check", "--types", "q4_k,exl2")
    assert (result.status, "match the reference: 2 types" in result.out) == (0, True)


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_the_check_fails_on_a_kernel_that_is_off(run, monkeypatch, factor):
    correct = kernels.gather
    monkeypatch.setattr(kernels, "gather", lambda *arguments: correct(*arguments) * factor)
    result = run("bench", "--check", "--types", "q8_0", "--json")
    assert result.status == 1
    assert {failure["operation"] for failure in json.loads(result.out)["failures"]} == {"gather"}


def test_a_training_step_beside_bitsandbytes_and_dense(run, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny_model("llama", intermediate_size=128)  # on the CPU, bitsandbytes needs rows of whole blocks
    model.save_pretrained(tmp_path)
    result = json.loads(run("bench", tmp_path, *TRAIN, "--exact", "--json").out)
    assert (result["format"], result["tokens"], result["rank"]) == ("nf4", 16, 16)
    assert list(result["sides"]) == ["packweight", "bitsandbytes nf4", "dense float32"]
    ours, theirs, dense = (side["first_loss"] for side in result["sides"].values())
    ids = torch.tensor([some_tokens(16, 0, model.config.vocab_size)])
    assert dense == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)
    assert ours == pytest.approx(theirs, rel=1e-4) and theirs != dense


def test_training_says_what_is_missing(run, refusal, monkeypatch, tiny):
    def measure(sides, *arguments):
        return {name: {"step_seconds": 2.0, "peak_memory": 10**9, "first_loss": 3.0} for name in sides}

    monkeypatch.setattr("packweight.benchmarks.training.measure_training", measure)
    result = run("bench", MODELS / "llama.gguf", *TRAIN)
    assert "name the unquantized model with --peer" in result.err
    assert result.out.splitlines()[-1].split() == ["packweight", "2.00", "1.00x", "1.00", "GB", "3.000"]
    monkeypatch.setattr(training, "is_installed", lambda package: package != "bitsandbytes")
    result = run("bench", MODELS / "llama.gguf", *TRAIN, "--peer", tiny.path)
    assert "pip install bitsandbytes" in result.err
    assert "dense float32" in result.out and "bitsandbytes" not in result.out
    monkeypatch.setattr(training, "is_installed", lambda package: False)
    assert "pip install peft" in refusal("bench", tiny.path, *TRAIN)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--types", "q9"], "unknown type 'q9'"),
        (["--batch", 8], "give a SOURCE"),
        (["--train"], "needs a SOURCE"),
        ([MODELS / "llama.gguf", "--train", "--batch", 2], "takes no"),
        ([MODELS / "llama.gguf", "--train", "--peer", MODELS / "llama.gguf"], "an unquantized transformers model"),
        ([MODELS / "llama.gguf", "--check"], "leave out the SOURCE"),
        ([MODELS / "llama.gguf", "--alone", "--depth", 10**7], "context holds"),
    ],
)
def test_bad_options_are_refused(refusal, arguments, message):
    assert message in refusal("bench", *arguments)
