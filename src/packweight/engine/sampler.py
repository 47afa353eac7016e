"""Chooses a sequence's tokens, from the distribution that transformers' logits processors would leave."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.kernels.cpu import native


@dataclass(frozen=True)
class Sampling:
    """The penalties apply first, and then the others in this order."""

    temperature: float = 0  # 0 takes the likeliest token
    top_k: int = 0  # 0 for all
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1  # for tokens of the prompt too
    presence_penalty: float = 0  # for generated tokens
    frequency_penalty: float = 0  # for each time that a token was generated


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Iterable[int] = (), seed: int = 0) -> None:
        self._native, self._random = native.Sampling(sampling, None), random.Random(seed)
        self._penalises = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._counts = dict.fromkeys(prompt, 0) if self._penalises else {}

    def choose(self, logits: Tensor, suppressed: Iterable[int] = ()) -> int:
        """The next token. The penalties and suppressions are written to `logits`."""
        if logits.dtype != torch.float32 or logits.stride() != (1,) or not logits.is_cpu or not len(logits):
            raise PackweightError("the sampler takes one row of float32 logits on the CPU")
        chance = self._random.random()
        token = native.sample(logits.data_ptr(), len(logits), self._native, self._counts, list(suppressed), chance)
        if self._penalises:
            self._counts[token] = self._counts.get(token, 0) + 1
        return token
