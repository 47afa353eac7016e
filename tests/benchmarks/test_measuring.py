"""That the benchmarks count correctly. Nothing here depends on a speed."""

import functools
import os

import pytest
import torch
from support import DATA, relative_error

import packweight as pw
from packweight import kernels
from packweight.benchmarks import child
from packweight.benchmarks.ggml import GgmlSide
from packweight.benchmarks.model import bytes_per_step
from packweight.benchmarks.timing import Rates, compare
from packweight.benchmarks.workload import Workload
from packweight.formats.synthetic import random_matrix

MODELS = DATA / "gguf/models"


def test_the_ratio_is_the_median_of_the_rounds_ratios():
    turns = []

    def side(name, seconds):
        return lambda: turns.append(name) or seconds.pop(0)

    assert compare(12, side("a", [1, 2, 6]), side("b", [6, 3, 12]), rounds=3) == Rates(6, 2, 2)
    assert "".join(turns) == "abbaab"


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


@pytest.mark.skipif(not child.has_llama_cpp(), reason="llama-cpp-python is not installed")
def test_libggml_is_given_the_same_product():
    x = torch.randn(5, 256)
    with child.in_child(functools.partial(GgmlSide, 1)) as call:
        for kind in ("q4_0", "q4_k", "iq2_s", "bf16"):
            matrix = random_matrix(kind, (32, 256))
            assert call("prepare", kind, matrix.rows.numpy().tobytes(), (32, 256), 2, x.numpy().tobytes())
            call("seconds")
            theirs = torch.frombuffer(bytearray(call("result")), dtype=torch.float32).view(5, 32)
            assert relative_error(theirs, x @ kernels.dequantize(matrix, torch.float32).T) < 0.02
