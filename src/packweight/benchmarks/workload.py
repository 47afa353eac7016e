"""The work that both sides of the model benchmark are given."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int  # one sequence, from an empty cache
    new_tokens: int  # steps of generation
    depth: int  # tokens in each sequence's cache before generation
    batch: int  # sequences that generate together
    sampling: dict[str, Any] = field(default_factory=dict)  # for `generate`. llama.cpp only decodes

    @property
    def longest(self) -> int:
        return max(self.prompt_tokens, self.depth + 1 + self.new_tokens)


def some_tokens(count: int, sequence: int, vocabulary: int) -> list[int]:
    """Ordinary tokens, different for each sequence so that a batch does not agree on its experts."""
    return [(100 + 997 * sequence + position) % vocabulary for position in range(count)]
