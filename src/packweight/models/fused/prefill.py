"""Takes the prompts of a call of `generate` into the engine's sequences."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from packweight.engine.checks import require
from packweight.engine.executor import LanguageModel
from packweight.engine.sequence import Sequence
from packweight.engine.state import CacheShape

# A window then holds no more than a piece beside its own rows.
_PIECE = 2048
# The next turn of a chat drops the last few tokens of this prompt, so a long one gets a checkpoint before them.
_TAIL, _LONG = 64, 512


class Prompt(NamedTuple):
    tokens: list[int]
    positions: list[int]
    visible: list[bool]  # of the cached tokens too

    def unpadded(self) -> "Prompt":
        first = self.visible.index(True)
        return Prompt(self.tokens[first:], self.positions[first:], self.visible[first:])


def text_positions(positions: Any, batch: int) -> Tensor:
    """[batch, length], for positions of text, whose coordinates are all the same."""
    axes = positions[-3:] if positions.dim() == 3 else positions[None]
    require((axes == axes[0]).all(), "the prompt ends in an image")
    return axes[0].expand(batch, -1)


def mark_padding(sequence: Sequence, visible: list[bool]) -> None:
    sequence.visible = None if all(visible) else torch.tensor(visible, device=sequence.device)


def prefill(model: LanguageModel, sequences: list[Sequence], prompts: list[Prompt]) -> Tensor:
    """The logits after each prompt. In `sequences`, one that repeats the one before is replaced by its fork."""
    fresh = not sequences[0].length
    firsts = [row for row, prompt in enumerate(prompts) if not (fresh and row and prompt == prompts[row - 1])]
    pieces = {}
    for row in firsts:
        mark_padding(sequences[row], prompts[row].visible)
        pieces[row] = _pieces(len(prompts[row].tokens), sequences[row])
    logits: dict[int, Tensor] = {}
    for turn in range(max(map(len, pieces.values()))):
        taken = {row: cuts[turn] for row, cuts in pieces.items() if turn < len(cuts)}
        tokens = [prompts[row].tokens[piece] for row, piece in taken.items()]
        positions = [prompts[row].positions[piece] for row, piece in taken.items()]
        logits |= zip(taken, model.logits([sequences[row] for row in taken], tokens, positions), strict=True)
    for row in range(len(prompts)):
        if row not in logits:
            sequences[row], logits[row] = sequences[row - 1].fork(), logits[row - 1]
    return torch.stack([logits[row] for row in range(len(prompts))])


def _pieces(count: int, sequence: Sequence) -> list[slice]:
    windows = {index: shape.window for index, shape in enumerate(sequence.shapes) if isinstance(shape, CacheShape)}
    # A cache that is shorter than its layer's window drops rows between steps, which one step would have seen.
    if any(not 0 < windows[index] <= reach + 1 for index, reach in sequence.reaches.items()):
        return [slice(count)]
    forgets = sequence.reaches or not all(isinstance(shape, CacheShape) for shape in filter(None, sequence.shapes))
    end = count - _TAIL if forgets and sequence.reversible and count > _LONG else count
    starts = [*range(0, end - 1 or 1, _PIECE), *([end] if end < count else [])]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], count], strict=True)]
