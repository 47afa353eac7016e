"""How well a language model predicts a text, alone and beside a reference model.

The text is cut into windows that do not overlap. Each starts from an empty cache, and every prediction in it is scored.
"""

import errno
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.models.continuation import context_limit, later_logits
from packweight.quantizer.text import start_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Logits held at once. A longer window goes through the model in pieces, joined by the key-value cache.
MAX_LOGITS = 1 << 25
# No token is nearly this long on average, so a long file need not be tokenized to its end.
_CHARACTERS_PER_TOKEN = 64

Report = Callable[[int, int], None]


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error of the mean, with tokens taken as independent

    @classmethod
    def of(cls, pieces: list[Tensor]) -> "Estimate":
        samples = torch.cat(pieces).double()
        return cls(float(samples.mean()), float(samples.std()) / math.sqrt(len(samples)))

    def exp(self) -> "Estimate":
        value = float(torch.tensor(self.mean, dtype=torch.float64).exp())  # infinite where math.exp would raise
        return Estimate(value, value * self.error)


@dataclass(frozen=True)
class Scores:
    tokens: int
    perplexity: Estimate
    kl: Estimate | None = None  # KL(reference || model), in nats for each token
    top1: Estimate | None = None  # how often the two agree on the likeliest token
    divergences: Tensor | None = None  # each token's KL

    def kl_percentile(self, percent: float) -> float | None:
        return None if self.divergences is None else float(np.percentile(self.divergences.numpy(), percent))


def cut_windows(tokenizer: Any, text: str, context: int, tokens: int | None) -> list[Tensor]:
    """Windows of up to `context` inputs and one more token, which score up to `tokens` tokens of the text in all."""
    text = text[: tokens and max(tokens, 1024) * _CHARACTERS_PER_TOKEN]
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    start = start_tokens(tokenizer)  # each window gets it
    ids = (start + ids)[: tokens and tokens + 1]
    if len(ids) < 3:
        raise PackweightError("the text is too short to score; give at least a few sentences")
    return [
        torch.tensor((start or [ids[at]]) + ids[at + 1 : at + context + 1]) for at in range(0, len(ids) - 1, context)
    ]


def _predictions(model: "PreTrainedModel", windows: list[Tensor], report: Report) -> Iterator[tuple[Tensor, Tensor]]:
    """Float32 log-probabilities [tokens, vocabulary] on the CPU and the tokens that they predict, piece by piece."""
    vocabulary, limit = model.config.get_text_config().vocab_size, context_limit(model)
    if limit and len(windows[0]) - 1 > limit:
        raise PackweightError(f"the model's context holds {limit} tokens; use --context {limit} or less")
    if max(int(window.max()) for window in windows) >= vocabulary:
        raise PackweightError(f"the tokenizer gives tokens that are outside the model's vocabulary of {vocabulary}")
    step, done, total = max(1, MAX_LOGITS // vocabulary), 0, sum(len(window) - 1 for window in windows)
    for window in windows:
        cache = None
        for number, targets in enumerate(window[1:].split(step)):
            report(done, total)
            inputs = window[None, : number * step + len(targets)]
            with torch.no_grad():
                logits, cache = later_logits(model, inputs, number * step, cache, use_cache=len(window) - 1 > step)
            log_probabilities = logits[0].float().log_softmax(dim=-1).cpu()
            del logits
            if log_probabilities.amax().isnan():
                raise PackweightError("the model's logits are not finite; in float16, try --dtype float32")
            yield log_probabilities, targets
            done += len(targets)


def _losses(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    return -log_probabilities.gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class Reference:
    """A model's predictions, kept in a temporary file so that neither they nor the model stay in memory."""

    scores: Scores
    vocabulary: int
    file: IO[bytes]

    @classmethod
    def record(cls, model: "PreTrainedModel", windows: list[Tensor], file: IO[bytes], report: Report) -> "Reference":
        losses = []
        for log_probabilities, targets in _predictions(model, windows, report):
            losses.append(_losses(log_probabilities, targets))
            try:
                file.write(log_probabilities.numpy().data)
                file.flush()
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                raise PackweightError(
                    f"the reference's predictions do not fit in {tempfile.gettempdir()}; "
                    "score fewer --tokens, or set TMPDIR to a larger disk"
                ) from error
        return cls(Scores(sum(map(len, losses)), Estimate.of(losses).exp()), log_probabilities.shape[1], file)

    def next_rows(self, count: int) -> Tensor:
        data = bytearray(4 * count * self.vocabulary)
        self.file.readinto(data)  # type: ignore[attr-defined]
        return torch.frombuffer(data, dtype=torch.float32).view(count, self.vocabulary)


def score(model: "PreTrainedModel", windows: list[Tensor], reference: Reference | None, report: Report) -> Scores:
    """The model's scores on the windows, which must be the ones that the reference was recorded on."""
    losses, divergences, agreements = [], [], []
    if reference:
        reference.file.seek(0)
    for predicted, targets in _predictions(model, windows, report):
        losses.append(_losses(predicted, targets))
        if reference:
            # Two conversions of one model may pad its vocabulary differently.
            width = min(reference.vocabulary, predicted.shape[1])
            expected, predicted = reference.next_rows(len(targets))[:, :width], predicted[:, :width]
            agreements.append(expected.argmax(dim=1) == predicted.argmax(dim=1))
            gaps = predicted.neg_().add_(expected)
            # Tokens that both rule out give NaN, and weigh nothing.
            divergences.append(gaps.mul_(expected.exp_()).nansum(dim=1))
    scores = Scores(sum(map(len, losses)), Estimate.of(losses).exp())
    if not reference:
        return scores
    return replace(
        scores, kl=Estimate.of(divergences), top1=Estimate.of(agreements), divergences=torch.cat(divergences)
    )
