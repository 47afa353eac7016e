"""How tokens are chosen: from the distribution that transformers' logits processors would leave."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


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

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class BatchSampler(Protocol):
    """Made with a prompt and a seed for each row of a batch. A row's tokens depend on no other row."""

    def choose(self, logits: Tensor, rows: list[int], suppressed: Iterable[int] = ()) -> list[int]:
        """The next token of each of these rows, from a line of float32 `logits` each, which it may overwrite."""
        ...
