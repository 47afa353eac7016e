"""That the benchmarks run and count correctly. Nothing here depends on a speed."""

import functools
import json
import os

import pytest
import torch
from support import DATA, relative_error

import packweight as pw
from packweight import kernels
from packweight.benchmarks import child
from packweight.benchmarks import kernels as kernel_benchmarks
from packweight.benchmarks.ggml import GgmlSide
from packweight.benchmarks.model import bytes_per_step
from packweight.benchmarks.timing import Rates, compare
from packweight.benchmarks.workload import Workload
from packweight.formats.synthetic import random_matrix

MODELS = DATA / "gguf/models"
SHORT = ["--prompt-tokens", 8, "--new-tokens", 2, "--depth", 4, "--batch", 2, "--rounds", 2]

needs_llama_cpp = pytest.mark.skipif(not child.has_llama_cpp(), reason="llama-cpp-python is not installed")


def test_the_ratio_is_the_median_of_the_rounds_ratios():
    turns = []

    def side(name, seconds):
        return lambda: turns.append(name) or seconds.pop(0)

    assert compare(12, side("a", [1, 2, 6]), side("b", [6, 3, 12]), rounds=3) == Rates(6, 2, 2)
    assert "".join(turns) == "abbaab"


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


def test_a_crash_in_the_child_is_one_message():
    with child.in_child(functools.partial(os._exit, 3)) as call, pytest.raises(pw.PackweightError, match="status 3"):
        call("anything")


def test_bytes_per_step_count_the_active_experts_and_the_cache_but_no_lookup_table():
    model = pw.from_pretrained(MODELS / "mixtral.gguf")
    config, sizes = model.config, {name: weight.nbytes for name, weight in model.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    others = sum(sizes.values()) - experts - sizes["model.embed_tokens.weight"]
    cache = 101 * config.num_hidden_layers * 2 * model.model.layers[0].self_attn.k_proj.out_features * 2
    share = config.num_experts_per_tok / config.num_local_experts
    assert bytes_per_step(model, Workload(0, 2, 100, 1)) == pytest.approx(others + share * experts + cache)


def test_the_kernel_table(run, monkeypatch):
    small = kernel_benchmarks.Sizes((32, 256), (32, 256), (8,), (4, 16, 256), active_experts=2, rotation_bytes=10_000)
    monkeypatch.setattr(kernel_benchmarks, "Sizes", lambda: small)
    monkeypatch.setattr(kernel_benchmarks, "cpu_limits", lambda: {"bandwidth": 2e9, "dot_peak": 3e9})
    lines = run("bench", "--types", "Q4_K,higgs3", "--rounds", 1).out.splitlines()
    assert [line.split()[0] for line in lines[3:-1]] == ["type", "q4_k", "higgs3_p1", "higgs3_p2", "dense"]
    assert lines[4].endswith("x") == child.has_llama_cpp()
    assert "dequantize and loop" in lines[-1]


@needs_llama_cpp
def test_libggml_is_given_the_same_product():
    x = torch.randn(5, 256)
    with child.in_child(functools.partial(GgmlSide, 1)) as call:
        for kind in ("q4_0", "q4_k", "iq2_s", "bf16"):
            matrix = random_matrix(kind, (32, 256))
            assert call("prepare", kind, matrix.rows.numpy().tobytes(), (32, 256), 2, x.numpy().tobytes())
            call("seconds")
            theirs = torch.frombuffer(bytearray(call("result")), dtype=torch.float32).view(5, 32)
            assert relative_error(theirs, x @ kernels.dequantize(matrix, torch.float32).T) < 0.02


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
