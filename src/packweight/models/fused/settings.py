"""Reads the logits processors that `generate` has prepared into the settings of the engine's sampler."""

import math
from typing import Any, NamedTuple

from transformers import generation

from packweight.engine.checks import require
from packweight.engine.sampler import Sampling

# A processor's class, the sampler's setting, and the processor's name for it.
_SETTINGS = {
    generation.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    generation.TemperatureLogitsWarper: ("temperature", "temperature"),
    generation.TopKLogitsWarper: ("top_k", "top_k"),
    generation.TopPLogitsWarper: ("top_p", "top_p"),
    generation.MinPLogitsWarper: ("min_p", "min_p"),
}


class Suppression(NamedTuple):
    """Tokens that cannot follow a sequence of a length from `start` up to `stop`."""

    tokens: list[int]
    start: int
    stop: float


class Choice(NamedTuple):
    sampling: Sampling
    suppressions: list[Suppression]
    unpenalised: list[int]  # how many tokens at the start of each row the repetition penalty passes over

    def suppressed(self, length: int) -> list[int]:
        return [int(token) for tokens, start, stop in self.suppressions if start <= length < stop for token in tokens]


def read_processors(processors: list[Any], do_sample: bool, batch: int) -> Choice:
    settings: dict[str, Any] = {"temperature": 1.0 if do_sample else 0.0}
    suppressions, unpenalised = [], [0] * batch
    for processor in processors:
        if type(processor) not in _SETTINGS:
            suppressions.append(_suppression(processor))
            continue
        setting, name = _SETTINGS[type(processor)]
        settings[setting] = getattr(processor, name)
        ignored = getattr(processor, "prompt_ignore_length", None)
        if ignored is not None:
            unpenalised = [ignored] * batch if isinstance(ignored, int) else ignored.tolist()
    require(len(unpenalised) == batch, "the repetition penalty is unusual")
    return Choice(Sampling(**settings), suppressions, unpenalised)


def _suppression(processor: Any) -> Suppression:
    kind = type(processor)
    if kind is generation.MinLengthLogitsProcessor:
        return Suppression(processor.eos_token_id.flatten().tolist(), 0, processor.min_length)
    if kind is generation.MinNewTokensLengthLogitsProcessor:
        stop = processor.prompt_length_to_skip + processor.min_new_tokens
        return Suppression(processor.eos_token_id.flatten().tolist(), 0, stop)
    if kind is generation.SuppressTokensAtBeginLogitsProcessor:
        return Suppression(processor.begin_suppress_tokens.tolist(), processor.begin_index, processor.begin_index + 1)
    require(kind is generation.SuppressTokensLogitsProcessor, f"it has no {kind.__name__}")
    return Suppression(processor.suppress_tokens.tolist(), 0, math.inf)
