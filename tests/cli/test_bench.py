"""That the command runs and reports. Nothing here depends on a speed."""

import json

import pytest
from support import DATA

from packweight import kernels
from packweight.benchmarks import child

MODELS = DATA / "gguf/models"
SHORT = ["--prompt-tokens", 8, "--new-tokens", 2, "--depth", 4, "--batch", 2, "--rounds", 2]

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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--types", "q9"], "unknown type 'q9'"),
        (["--batch", 8], "give a SOURCE"),
        ([MODELS / "llama.gguf", "--check"], "leave out the SOURCE"),
        ([MODELS / "llama.gguf", "--alone", "--depth", 10**7], "context holds"),
    ],
)
def test_bad_options_are_refused(refusal, arguments, message):
    assert message in refusal("bench", *arguments)
