import json
import math
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import DATA

from packweight.cli.plot import plot_divergence
from packweight.quantizer import evaluation

TEXT = "The weights stay packed, and the kernels multiply with them as they are. " * 2


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@torch.no_grad()
def logits_and_targets(tiny, context, tokens):
    ids = torch.tensor(tiny.tokenizer.encode(TEXT)[: tokens + 1])
    return torch.cat([tiny.model(window[None]).logits[0] for window in ids[:-1].split(context)]).double(), ids[1:]


@pytest.mark.parametrize("max_logits", [evaluation.MAX_LOGITS, 96 * 7])
def test_figures_follow_their_definitions(run, tiny, other, text, monkeypatch, max_logits):
    monkeypatch.setattr(evaluation, "MAX_LOGITS", max_logits)
    arguments = ["--text", text, "--reference", tiny.path, "--context", 32, "--tokens", 100, "--json"]
    apart, same = map(json.loads, run("eval", other.path, tiny.path, *arguments).out.splitlines())
    (expected, targets), (got, _) = logits_and_targets(tiny, 32, 100), logits_and_targets(other, 32, 100)
    losses = F.cross_entropy(got, targets, reduction="none")
    kl = F.kl_div(got.log_softmax(1), expected.softmax(1), reduction="none").sum(1)
    agree = (got.argmax(1) == expected.argmax(1)).double()
    figures = {
        "tokens": 100,
        "bits_per_weight": 32,
        "bytes": 4 * other.model.num_parameters(),
        "perplexity": math.exp(losses.mean()),
        "perplexity_stderr": math.exp(losses.mean()) * float(losses.std()) / 10,
        "reference_perplexity": math.exp(F.cross_entropy(expected, targets)),
        "kl": float(kl.mean()),
        "kl_stderr": float(kl.std()) / 10,
        "kl_p99": float(kl.quantile(0.99)),
        "kl_p999": float(kl.quantile(0.999)),
        "top1": float(agree.mean()),
        "top1_stderr": float(agree.std()) / 10,
    }
    assert {key: apart[key] for key in figures} == pytest.approx(figures, rel=1e-4)
    assert (same["kl"], same["top1"]) == (0, 1)


def test_without_a_reference_there_is_only_perplexity(run, tiny, text):
    figures = json.loads(run("eval", tiny.path, "--text", text, "--tokens", 0, "--json").out)
    assert (figures["tokens"], figures["kl"], figures["top1"]) == (len(TEXT) - 1, None, None)
    assert f"{figures['perplexity']:.3f} ± " in run("eval", tiny.path, "--text", text).out


def test_labels_in_the_plot_do_not_overlap(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    sizes = [(700, 0.1)] * 4 + [(705, 0.101), (600, 0.4), (940, 0.02)]
    plot_divergence(
        [{"source": "a-long-name.gguf", "bytes": mb * 1e6, "kl": kl, "kl_stderr": 0.001} for mb, kl in sizes], tmp_path
    )
    figures[0].draw_without_rendering()
    boxes = [label.get_window_extent() for label in figures[0].axes[0].texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(sizes)
    assert all(figures[0].axes[0].bbox.containsx(x) for box in boxes for x in box.intervalx)


def test_each_window_starts_with_the_first_token_of_a_model_that_has_one():
    class Letters:
        bos_token_id = 1

        def encode(self, text, add_special_tokens=True, verbose=True):
            return [1] * add_special_tokens + list(text.encode())

    windows = evaluation.cut_windows(Letters(), "abcdefg", context=3, tokens=None)
    assert [window.tolist() for window in windows] == [[1, 97, 98, 99], [1, 100, 101, 102], [1, 103]]


def test_a_broken_model_is_named_and_earlier_results_are_kept(run, tiny, text, tmp_path):
    broken = shutil.copytree(tiny.path, tmp_path / "broken")
    weights = load_file(tiny.path / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * math.nan
    save_file(weights, broken / "model.safetensors")
    result = run("eval", tiny.path, broken, "--text", text, "--json")
    assert (result.status, json.loads(result.out)["source"]) == (1, str(tiny.path))
    assert f"cannot score {broken}: the model's logits are not finite" in result.err


def test_plot(run, tiny, other, text, tmp_path):
    pytest.importorskip("matplotlib")
    assert run("eval", other.path, "--text", text, "--reference", tiny.path, "--plot", tmp_path / "kl.svg").status == 0
    assert other.path.name in (tmp_path / "kl.svg").read_text()


def test_refusals(refusal, tiny, text, tmp_path, monkeypatch):
    command = ["eval", tiny.path, "--text", text]
    assert "--context 128" in refusal(*command, "--context", 140)
    assert "too short" in refusal(*command, "--tokens", 1)
    assert "different vocabularies" in refusal(*command, "--reference", DATA / "gguf/models/llama.gguf")
    assert "--reference" in refusal(*command, "--plot", tmp_path / "kl.svg")
    assert ".svg" in refusal(*command, "--reference", tiny.path, "--plot", tmp_path / "kl.txt")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal(*command, "--reference", tiny.path, "--plot", tmp_path / "kl.svg")
