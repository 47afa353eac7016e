"""Chooses tokens on the device. Its launches are queued while the step still runs, and only the ids come back."""

import random
from collections.abc import Iterable

import torch
from torch import Tensor

from packweight.engine.gpu.batch import upload
from packweight.engine.sampler import Sampling
from packweight.errors import PackweightError

# Ties with the k-th logit stay, as in transformers, up to this many.
_TIES = 64


class GpuSampler:
    def __init__(self, sampling: Sampling, prompts: list[list[int]], seeds: list[int]) -> None:
        self._sampling, self._prompts, self._randoms = sampling, prompts, list(map(random.Random, seeds))
        self._counts: Tensor | None = None  # how often each row has generated each token, or -1 if it has not seen it

    def choose(self, logits: Tensor, rows: list[int], suppressed: Iterable[int] = ()) -> list[int]:
        sampling, device, size = self._sampling, logits.device, logits.shape[1]
        if sampling.penalises:
            all_counts, places = self._seen(logits), upload(rows, torch.int64, device)
            counts = all_counts.index_select(0, places)
            logits = self._penalised(logits, counts)
        if banned := [token for token in suppressed if 0 <= token < size]:
            logits.index_fill_(1, upload(banned, torch.int64, device), -torch.inf)
        if sampling.temperature:
            tokens, finite = self._draw(logits, [self._randoms[row].random() for row in rows])
        else:
            tokens, finite = logits.argmax(1, keepdim=True), None
        if sampling.penalises:
            all_counts.index_copy_(0, places, counts.scatter_(1, tokens, counts.gather(1, tokens).clamp_(min=0) + 1))
        chosen = (tokens if finite is None else tokens.where(finite, -1)).flatten().tolist()
        if min(chosen) < 0:
            raise PackweightError("the logits are not finite, or all tokens are suppressed, so none can be sampled")
        return chosen

    def _seen(self, logits: Tensor) -> Tensor:
        if self._counts is None:
            size, prompts = logits.shape[1], enumerate(self._prompts)
            places = [row * size + token for row, prompt in prompts for token in set(prompt) if 0 <= token < size]
            self._counts = logits.new_full((len(self._prompts), size), -1)
            self._counts.view(-1).index_fill_(0, upload(places, torch.int64, logits.device), 0)
        return self._counts

    def _penalised(self, logits: Tensor, counts: Tensor) -> Tensor:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            logits = torch.where(counts < 0, logits, torch.where(logits < 0, logits * penalty, logits / penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            logits = logits - (counts > 0) * (sampling.presence_penalty + sampling.frequency_penalty * counts)
        return logits

    def _draw(self, logits: Tensor, chances: list[float]) -> tuple[Tensor, Tensor]:
        """A token for each row, and whether its logits allowed one."""
        sampling, size, tokens = self._sampling, logits.shape[1], None
        top_k = sampling.top_k if sampling.top_k < size else 0
        if top_k:
            logits, tokens = logits.topk(min(top_k + _TIES, size), 1)
        elif sampling.top_p < 1:
            logits, tokens = logits.sort(1, descending=True)
        peak = logits.amax(1, keepdim=True)
        # In float64, so that the sums below do not lose the long tail.
        weights = (logits - peak).double().div_(sampling.temperature).exp_()
        if top_k:
            weights *= logits >= logits[:, top_k - 1 : top_k]
        if sampling.top_p < 1:  # a token stays while those before it weigh less. The likeliest always stays
            sums = weights.cumsum(1)
            weights[:, 1:] *= sums[:, :-1] < sampling.top_p * sums[:, -1:]
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        sums = weights.cumsum(1)
        drawn = sums[:, -1:] * upload(chances, torch.float64, logits.device)[:, None]
        places = torch.searchsorted(sums, drawn, right=True).clamp_(max=sums.shape[1] - 1)
        return places if tokens is None else tokens.gather(1, places), peak.isfinite()
