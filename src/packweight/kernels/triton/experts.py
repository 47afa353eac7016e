"""Dealing the tokens of a grouped product to programs, on the device."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div


class Groups(NamedTuple):
    """Which expert each token goes to. A plain product has no m_sizes."""

    m_sizes: Tensor | None = None

    @property
    def experts(self) -> int:
        return 1 if self.m_sizes is None else self.m_sizes.shape[0]

    def slots(self, tokens: int, size: int) -> int:
        """Enough runs of at most `size` tokens of one expert, whatever m_sizes holds."""
        return min(tokens, ceil_div(tokens, size) + self.experts - 1)

    def arguments(self) -> tuple[Tensor | None, int, int]:
        """A kernel's `m_sizes`, `experts` and `EXPERTS`."""
        return self.m_sizes, self.experts, 0 if self.m_sizes is None else 1 << (self.experts - 1).bit_length()


@triton.jit
def find_tokens(
    slot: tensor, tokens: tensor, m_sizes: tensor, experts: tensor, SIZE: constexpr, EXPERTS: constexpr
) -> tl.tuple:
    """The expert of a slot, its first token, and the end of that expert's tokens. A spare slot starts at its end.

    Counts are clamped and the last expert takes what is left, so every token has exactly one slot.
    """
    if EXPERTS == 0:
        expert, first, stop = tl.cast(0, tl.int32), slot.to(tl.int64) * SIZE, tokens
    else:
        each = tl.arange(0, EXPERTS)
        counts = tl.load(m_sizes + each, each < experts - 1, other=tokens)
        counts = tl.minimum(tl.maximum(counts, 0), tokens)
        totals = tl.cumsum(counts, 0)
        starts, stops = tl.minimum(totals - counts, tokens), tl.minimum(totals, tokens)
        slots = (stops - starts + SIZE - 1) // SIZE
        place = slot - (tl.cumsum(slots, 0) - slots)
        mine = (place >= 0) & (place < slots)
        expert = tl.sum(tl.where(mine, each, 0))
        first, stop = tl.sum(tl.where(mine, starts + place * SIZE, 0)), tl.sum(tl.where(mine, stops, 0))
    return expert, first, stop
