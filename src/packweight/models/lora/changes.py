"""What an adapter does to each parameter of a model, whichever file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packweight.tensor import PackedTensor


@dataclass(frozen=True, eq=False)
class LowRankUpdate:
    """The update `scale * b @ a` of a matrix [out, in] or a table [tokens, width], or of a stack of matrices."""

    b: Tensor  # [..., rows, rank]
    a: Tensor  # [..., rank, columns]
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.b.shape[:-1], self.a.shape[-1])

    @classmethod
    def zero(cls, shape: Sequence[int]) -> Self:
        return cls(torch.zeros(*shape[:-1], 0), torch.zeros(*shape[:-2], 0, shape[-1]))

    def __add__(self, other: "LowRankUpdate") -> "LowRankUpdate":
        b = torch.cat([self.b, other.b * (other.scale / self.scale)], dim=-1)
        return LowRankUpdate(b, torch.cat([self.a, other.a], dim=-2), self.scale)

    def above(self, other: "LowRankUpdate") -> "LowRankUpdate":
        """The update of two matrices that are joined by rows. The rank stays if they were cut from one."""
        if self.scale == other.scale and torch.equal(self.a, other.a):
            return LowRankUpdate(torch.cat([self.b, other.b], dim=-2), self.a, self.scale)
        return self.padded(0, other.shape[-2]) + other.padded(self.shape[-2], 0)

    def padded(self, before: int, after: int) -> "LowRankUpdate":
        """With rows that do not change."""
        return LowRankUpdate(nn.functional.pad(self.b, (0, 0, before, after)), self.a, self.scale)


@dataclass(eq=False)
class Change:
    """Of one parameter. The parts apply in this order."""

    base: Tensor | None = None  # the base model's own values, as they were in training
    trained: Tensor | None = None  # from modules_to_save
    tokens: Tensor | None = None  # trainable_token_indices
    token_rows: Tensor | None = None
    low_rank: LowRankUpdate | None = None
    magnitude: Tensor | None = None  # DoRA's length of each output's weights
    offset: Tensor | None = None  # from lora_bias

    @property
    def whole(self) -> Tensor | None:
        """The values that take the place of the base model's."""
        return self.base if self.trained is None else self.trained

    def applied(self, stored: Tensor, owner: nn.Module, shape: Sequence[int]) -> Tensor:
        """The new values, in float32. `shape` is that for the adapter's vocabulary."""
        source = stored if self.whole is None else self.whole
        values = as_float32(source)
        if values.shape != tuple(shape):
            sizes = zip(reversed(values.shape), reversed(shape), strict=True)
            values = nn.functional.pad(values, [n for old, new in sizes for n in (0, new - old)])
        elif values is source:
            values = values.clone()
        if self.tokens is not None and self.token_rows is not None:
            values[self.tokens] = self.token_rows
        matrix = values.mT if is_transposed(owner, values) else values
        if update := self.low_rank:
            add = matrix.baddbmm_ if matrix.dim() == 3 else matrix.addmm_
            add(update.b, update.a, alpha=update.scale)
        if self.magnitude is not None:
            by_output = matrix.T if isinstance(owner, nn.Embedding) else matrix
            by_output *= (self.magnitude / by_output.norm(dim=1))[:, None]
        return values if self.offset is None else values + self.offset


@dataclass(frozen=True)
class Adapter:
    path: Path
    model: Any  # on the meta device, with the adapter's vocabulary
    changes: dict[str, Change]  # by parameter; tied ones under each of their names
    alpha: float


def is_transposed(owner: nn.Module, weight: Tensor) -> bool:
    """Whether the parameter is stored as [..., in, out]."""
    if weight.dim() == 3:
        return getattr(owner, "is_transposed", False)
    return weight.dim() == 2 and isinstance(owner, Conv1D)


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.dequantize(torch.float32) if isinstance(tensor, PackedTensor) else tensor.float()


def owner_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def same_change(one: Any, other: Any) -> bool:
    """Whether two changes, or two parts of them, are equal."""
    if type(one) is not type(other):
        return False
    if is_dataclass(one):
        return all(same_change(getattr(one, each.name), getattr(other, each.name)) for each in fields(one))
    return torch.equal(one, other) if isinstance(one, Tensor) else one == other
