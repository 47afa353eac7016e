"""The table that tells the kernels about a pass's sequences and tokens.

    | a row for each segment: its header, then its state in each layer | owners | ids | positions |

A segment is the part of one sequence's new tokens that the pass takes. A token's owner is the number of its segment.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packweight.engine.sequence import Sequence

FIELDS = 8  # of a header and of a layer's state; kernels/table.py reads them


class Segment(NamedTuple):
    sequence: Sequence
    states: "array[int]"
    taken: int  # new tokens that earlier passes of this step took
    tokens: int
    step_tokens: int

    @property
    def position(self) -> int:
        return self.sequence.length + self.taken

    @property
    def ends_step(self) -> bool:
        return self.taken + self.tokens == self.step_tokens

    def last_token(self) -> "Segment":
        return self._replace(taken=self.taken + self.tokens - 1, tokens=1)


def passes(segments: list[Segment], most: int) -> Iterator[list[Segment]]:
    """Cuts a step into passes of up to `most` tokens."""
    current, room = [], most
    for segment in segments:
        taken = 0
        while taken < segment.tokens:
            tokens = min(segment.tokens - taken, room)
            current.append(segment._replace(taken=taken, tokens=tokens))
            taken, room = taken + tokens, room - tokens
            if not room:
                yield current
                current, room = [], most
    if current:
        yield current


class Extent(NamedTuple):
    """All that the launches of a pass depend on."""

    segments: int
    tokens: int
    longest: int  # the most tokens of one segment
    keys: int  # about the most that a token sees

    @classmethod
    def of(cls, segments: list[Segment]) -> "Extent":
        tokens = [segment.tokens for segment in segments]
        return cls(len(segments), sum(tokens), max(tokens), max(each.position + each.tokens for each in segments))

    @property
    def token_fields(self) -> int:
        return self.tokens + self.tokens % 2  # Triton compiles again for a pointer that is not aligned to 16 bytes


def host_table(segments: list[Segment], extent: Extent, ids: list[int], positions: list[int]) -> Tensor:
    """Where the extent is larger than the segments, the spare ones have no tokens, and each owns one spare row."""
    numbers = array("q")
    owners: list[int] = []
    for index, (sequence, states, taken, tokens, _) in enumerate(segments):
        visible, length = sequence.visible, sequence.length
        mask = (0, 0) if visible is None else (visible.data_ptr(), len(visible))
        numbers.extend((len(owners), tokens, length + taken, length, *mask, 0, 0))
        numbers += states
        owners += [index] * tokens
    for index in range(len(segments), extent.segments):
        numbers.extend([len(owners)] + [0] * (FIELDS - 1 + len(states)))
        owners.append(index)
    for values in (owners, ids, positions):
        numbers.extend(values + [0] * (extent.token_fields - len(values)))
    return staged(torch.frombuffer(numbers, dtype=torch.int64), segments[0].sequence.device)


def staged(values: Tensor, device: torch.device) -> Tensor:
    """In memory from which a copy to the device does not wait for the work before it."""
    return values.pin_memory() if device.type == "cuda" else values


def upload(values: list[int] | list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(torch.tensor(values, dtype=dtype, device="cpu"), device).to(device, non_blocking=True)


class Batch:
    """The parts of a table on the device."""

    def __init__(self, table: Tensor, extent: Extent) -> None:
        self.extent, start = extent, len(table) - 3 * extent.token_fields
        self.segments = table[:start].view(extent.segments, -1)
        self.owners, self.ids, self.positions = table[start:].view(3, -1)[:, : extent.tokens]

    def state_of(self, layer: int) -> tuple[Tensor, int, int]:
        """A kernel's `segments`, `stride` and `state_at`."""
        return self.segments, self.segments.shape[1], FIELDS * (layer + 1)
