"""Both samplers against transformers' logits processors. The GPU's is in torch, so it runs on CPU tensors too."""

import random

import pytest
import torch
from transformers import generation

import packweight as pw
from packweight.engine.sampler import Sampling

SETTINGS = [
    {"temperature": 1},
    {"temperature": 0.6, "top_k": 20},
    {"temperature": 1.4, "top_p": 0.8},
    {"temperature": 0.9, "min_p": 0.1},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.3},
    {"temperature": 2, "top_k": 1},
    {"temperature": 1, "top_p": 0},
    {"temperature": 1, "top_k": 10**6, "min_p": 1},
]


@pytest.fixture(params=["cpu", "gpu on the cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def sampler(request):
    """Makes a function from a batch of logits to its tokens."""
    if request.param == "cpu":
        from packweight.engine.cpu import CpuSampler as kind
    else:
        pytest.importorskip("triton")
        from packweight.engine.gpu.sampler import GpuSampler as kind
    device = "cuda" if request.param == "gpu" else "cpu"

    def make(prompts=((),), seeds=(0,), **settings):
        made = kind(Sampling(**settings), prompts, seeds)

        def choose(logits, suppressed=(), rows=None):
            rows = list(range(len(prompts))) if rows is None else rows
            return made.choose(logits.repeat(len(rows), 1).to(device), rows, suppressed)

        return choose

    return make


def transformers_distribution(logits, prompt, temperature, top_k=0, top_p=1, min_p=0, repetition_penalty=1):
    processors = generation.LogitsProcessorList(
        [generation.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))]
    )
    processors.append(generation.TemperatureLogitsWarper(float(temperature)))
    processors += [generation.TopKLogitsWarper(top_k)] if top_k else []
    processors += [generation.TopPLogitsWarper(top_p)] if top_p < 1 else []
    processors.append(generation.MinPLogitsWarper(min_p))
    return processors(torch.tensor([prompt]), logits[None].double()).softmax(-1)[0]


@pytest.mark.parametrize("size", [7, 1000, 20_011])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution_is_that_of_transformers(sampler, settings, size, monkeypatch):
    """Evenly spaced chances give each token its share, to within one draw."""
    logits, draws = 3 * torch.randn(size), 500
    prompt, chances = logits.topk(3).indices.tolist(), ((draw + 0.5) / draws for draw in range(draws))
    monkeypatch.setattr(random.Random, "random", lambda _: next(chances))
    counts = torch.tensor(sampler([prompt] * draws, range(draws), **settings)(logits)).bincount(minlength=size)
    expected = transformers_distribution(logits, prompt, **settings)
    assert not counts[expected == 0].any()
    by_id, by_chance = torch.arange(size), expected.argsort(descending=True)  # a sampler may take either order
    assert min((counts - draws * expected)[order].cumsum(0).abs().max() for order in (by_id, by_chance)) < 0.51


def test_ties_with_the_last_of_the_top_k_stay(sampler):
    choose = sampler(temperature=1, top_k=2)
    assert {choose(torch.tensor([1.0, 0, 1, 2, 1]))[0] for _ in range(200)} == {0, 2, 3, 4}


def test_greedy_is_argmax(sampler):
    for logits in (torch.randn(1000), torch.zeros(300), torch.tensor([1, torch.nan, 3])):
        assert sampler()(logits) == [logits.argmax()]


def test_suppressed_tokens_and_penalties(sampler):
    logits = torch.tensor([5.0, 4.6, 4.2, 0])
    assert sampler()(logits, [0, 1, 99]) == [2]
    by_presence = sampler([[0, 99]], presence_penalty=1)
    assert [by_presence(logits)[0] for _ in range(5)] == [0, 1, 2, 0, 0]
    by_frequency = sampler(frequency_penalty=1)
    assert [by_frequency(logits)[0] for _ in range(5)] == [0, 1, 2, 0, 1]


def test_a_row_depends_only_on_its_own_seed_and_prompt(sampler):
    logits, settings = torch.rand(100), {"temperature": 1, "repetition_penalty": 9}
    alone, among_others = sampler([[1, 2]], [7], **settings), sampler([[5], [1, 2], [1, 2]], [7, 8, 7], **settings)
    steps = [among_others(logits, rows=rows) for rows in 5 * [[0, 1, 2]] + 5 * [[1, 2]]]
    assert [alone(logits)[0] for _ in steps] == [step[-1] for step in steps] != [step[-2] for step in steps]


@pytest.mark.parametrize("settings", [{}, {"top_k": 2}, {"top_p": 0.5, "repetition_penalty": 2}], ids=str)
@pytest.mark.parametrize("logits", [[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3], ids=str)
def test_logits_that_are_not_finite_are_refused(sampler, logits, settings):
    with pytest.raises(pw.PackweightError, match="not finite"):
        sampler(temperature=1, **settings)(torch.tensor(logits))
