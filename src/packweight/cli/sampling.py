"""The options that say how the next token is chosen."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from packweight.errors import PackweightError

# Dividing by a lower temperature can overflow, and the outcome would be the greedy one anyway.
_COLDEST = 1e-4


def _option(help: str, most: float | None = None) -> Any:
    return typer.Option(min=0, max=most, help=help)


@dataclass
class Sampling:
    temperature: Annotated[float | None, _option("Sample at this temperature. By default, greedy.")] = None
    top_k: Annotated[int | None, _option("Sample from the K likeliest tokens (0: from all).")] = None
    top_p: Annotated[float | None, _option("Sample from the likeliest tokens that add up to P.", most=1)] = None
    min_p: Annotated[float | None, _option("Leave out tokens under P times the likeliest.", most=1)] = None
    repetition_penalty: Annotated[float | None, _option("Above 1, repeated tokens become less likely.")] = None
    seed: Annotated[int | None, _option("Makes sampling repeatable.", most=2**63 - 1)] = None

    def __post_init__(self) -> None:
        for name, value in self._given("temperature", "top_p", "min_p", "repetition_penalty").items():
            if not math.isfinite(value) or (name == "repetition_penalty" and not value):
                raise PackweightError(f"--{name.replace('_', '-')} must be a positive number, not {value}")

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def apply_seed(self) -> None:
        import torch

        if self.seed is not None:
            torch.manual_seed(self.seed)

    def arguments(self) -> dict[str, Any]:
        """For the model's `generate`. Decoding is greedy unless an option that shapes the sample is given."""
        shape, penalty = self._given("temperature", "top_k", "top_p", "min_p"), self._given("repetition_penalty")
        one_answer = {"num_beams": 1, "num_return_sequences": 1}  # whatever the model's own settings say
        if not shape or shape.get("temperature", 1) < _COLDEST:
            return {"do_sample": False, **penalty, **one_answer}
        return {"do_sample": True, **shape, **penalty, **one_answer}
