"""The native sampler against transformers' logits processors."""

import pytest
import torch
from transformers import generation

import packweight as pw
from packweight.engine.sampler import Sampler, Sampling
from packweight.kernels.cpu import native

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
def test_the_distribution_is_that_of_transformers(settings, size):
    """Evenly spaced chances give each token its share, to within one draw."""
    logits, draws = 3 * torch.randn(size), 500
    prompt = logits.topk(3).indices.tolist()
    sampling, counts = native.Sampling(Sampling(**settings), None), torch.zeros(size)
    for draw in range(draws):
        row = logits.clone()
        counts[native.sample(row.data_ptr(), size, sampling, dict.fromkeys(prompt, 0), [], (draw + 0.5) / draws)] += 1
    expected = transformers_distribution(logits, prompt, **settings)
    assert not counts[expected == 0].any()
    assert (counts.cumsum(0) - draws * expected.cumsum(0)).abs().max() < 0.51


def test_ties_with_the_last_of_the_top_k_stay():
    sampler = Sampler(Sampling(temperature=1, top_k=2))
    assert {sampler.choose(torch.tensor([1.0, 0, 1, 2, 1])) for _ in range(200)} == {0, 2, 3, 4}


def test_greedy_is_argmax():
    for logits in (torch.randn(1000), torch.zeros(300), torch.tensor([1, torch.nan, 3])):
        assert Sampler(Sampling()).choose(logits.clone()) == logits.argmax()


def test_suppressed_tokens_and_penalties():
    logits = torch.tensor([5.0, 4.6, 4.2, 0])
    assert Sampler(Sampling()).choose(logits.clone(), [0, 1, 99]) == 2
    by_presence = Sampler(Sampling(presence_penalty=1), prompt=[0])
    assert [by_presence.choose(logits.clone()) for _ in range(5)] == [0, 1, 2, 0, 0]
    by_frequency = Sampler(Sampling(frequency_penalty=1))
    assert [by_frequency.choose(logits.clone()) for _ in range(5)] == [0, 1, 2, 0, 1]


def test_a_seed_repeats_its_tokens():
    def tokens(seed):
        sampler = Sampler(Sampling(temperature=1), seed=seed)
        return [sampler.choose(torch.zeros(100)) for _ in range(10)]

    assert tokens(1) == tokens(1) != tokens(2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_refused(value):
    with pytest.raises(pw.PackweightError, match="not finite"):
        Sampler(Sampling(temperature=1)).choose(torch.tensor([0, value, 1]))
