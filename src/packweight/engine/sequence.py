"""One sequence's state in all layers, which can grow, be forked and be rolled back."""

import copy
import ctypes
from array import array
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from packweight.engine.state import CacheShape, KeyValues, Recurrence, RecurrenceShape, Shape

_SPARE_POSITIONS = 256
# A chat goes back to the end of its last prompt, or to where that prompt began.
_CHECKPOINTS = 3
_LONGEST_STEP = 2048

States = dict[int, KeyValues | Recurrence]


class _Checkpoint(NamedTuple):
    length: int
    states: States  # of the layers that forget


class Sequence:
    """`reaches` says, for the layers that forget, how many positions before a step it may see. By default that is what
    their windows need. A sequence that is not `reversible` keeps no checkpoints."""

    def __init__(
        self,
        shapes: tuple[Shape, ...],
        device: torch.device,
        reaches: Mapping[int, int] | None = None,
        reversible: bool = True,
    ) -> None:
        self.shapes, self.device, self.reversible = shapes, device, reversible
        windows = {index: shape.window for index, shape in enumerate(shapes) if isinstance(shape, CacheShape)}
        self.reaches = {index: size - 1 for index, size in windows.items() if size} if reaches is None else reaches
        self.keeps_all = False  # no rows are dropped, although they are out of reach
        self.planned_length = 0  # until it is passed, no room is made beyond it
        self.visible: Tensor | None = None  # bool, and False for padding. Later positions are all visible
        # The C++ executor adds to this itself, so that Ctrl-C cannot come between a step and its count.
        self.counter = ctypes.c_int64()
        self._recurrent = {index for index, shape in enumerate(shapes) if isinstance(shape, RecurrenceShape)}
        self._checkpoints: list[_Checkpoint] = []
        self._after_prompt = False
        self.hold({}, 0)

    @property
    def length(self) -> int:
        return self.counter.value

    def hold(self, states: States, length: int) -> None:
        self._room = 0
        self.states, self.counter.value = states, length

    def prepare(self, count: int) -> "array[int]":
        """Makes room for a step, and returns each layer's addresses and sizes, as LayerState has them."""
        length = self.length
        if self.reversible and length and (count > 1 or self._after_prompt):
            self._save_checkpoint()
        self._after_prompt = count > 1
        if length + count > self._room:
            self._room = 0  # in case memory runs out on the way
            for index, shape in enumerate(self.shapes):  # one at a time, so that no whole cache is held twice
                if shape:
                    self.states[index] = self._grown(index, shape, count)
            self._table = array("q", [number for index in range(len(self.shapes)) for number in self._row(index)])
            ends = (state.start + state.capacity for state in self.states.values() if isinstance(state, KeyValues))
            self._room = min(ends, default=2**62)
        return self._table

    def _grown(self, index: int, shape: CacheShape | RecurrenceShape, count: int) -> KeyValues | Recurrence:
        state, length = self.states.get(index), self.length
        if isinstance(shape, RecurrenceShape):
            return state or Recurrence.empty(shape, self.device)
        if isinstance(state, KeyValues) and length + count <= state.start + state.capacity:
            return state
        start, needed = self.oldest(index) if state else 0, length + count
        stop = needed + max((length - start) // 4, _SPARE_POSITIONS)
        stop = min(stop, self.planned_length) if needed <= self.planned_length else stop
        if isinstance(state, KeyValues):
            return state.moved(start, length, stop - start)
        return KeyValues.empty(shape, 0, stop, self.device)

    def oldest(self, index: int) -> int:
        """The first position of a layer's KV cache that is still of use."""
        state = self.states[index]
        assert isinstance(state, KeyValues)
        return state.start if self.keeps_all else max(state.start, self.length - self.reaches.get(index, self.length))

    def _row(self, index: int) -> tuple[int, ...]:
        state = self.states.get(index)
        if isinstance(state, KeyValues):
            addresses = (state.keys.data_ptr(), state.values.data_ptr(), state.scales.data_ptr())
            return (*addresses, state.capacity, state.start, self.reaches.get(index, -1), 0, 0)
        return (0,) * 6 + ((state.history.data_ptr(), state.memory.data_ptr()) if state else (0, 0))

    def fork(self, spare: int = 2**62) -> "Sequence":
        """Another sequence that starts with this one's tokens, and has its room for up to `spare` more."""
        twin, states = Sequence(self.shapes, self.device, self.reaches, self.reversible), self.states.copy()
        for index, state in states.items():
            if isinstance(state, KeyValues):
                start = self.oldest(index)
                states[index] = state.moved(start, self.length, min(state.capacity, self.length - start + spare))
            else:
                states[index] = state.copy()
        twin.hold(states, self.length)
        twin.keeps_all, twin.visible, twin._after_prompt = self.keeps_all, self.visible, self._after_prompt
        twin.planned_length = self.planned_length
        return twin

    def prefix(self, wanted: int) -> "Sequence":
        """A fork of the first `reachable(wanted)` tokens."""
        view = copy.copy(self)
        view.counter = ctypes.c_int64(self.length)
        view.roll_back(wanted)  # which writes to no tensor
        return view.fork(_SPARE_POSITIONS)

    def _save_checkpoint(self) -> None:
        if not self._checkpoints or self._checkpoints[-1].length != self.length:
            # A window's rows are never written again, so holding on to them is enough.
            states = _copied({index: self.states[index] for index in (*self._recurrent, *self.reaches)})
            self._checkpoints = [*self._checkpoints[1 - _CHECKPOINTS :], _Checkpoint(self.length, states)]

    def _reach_from(self, checkpoint: _Checkpoint, wanted: int) -> int:
        length = min(checkpoint.length, wanted)
        for index, state in checkpoint.states.items():
            if isinstance(state, Recurrence):
                if length < checkpoint.length:
                    return 0
            elif state.start > max(length - self.reaches.get(index, length), 0):
                return 0
        return length

    def reachable(self, wanted: int) -> int:
        """The greatest length, up to `wanted`, that the sequence can go back to."""
        return max(
            self._reach_from(each, wanted) for each in (_Checkpoint(self.length, self.states), *self._checkpoints)
        )

    def roll_back(self, wanted: int) -> None:
        """Goes back to `reachable(wanted)`."""
        length = self.reachable(wanted)
        if length and self._reach_from(_Checkpoint(self.length, self.states), wanted) == length:
            self._cut(self.states, length)
        else:
            self._restore(wanted)

    def abandon_step(self) -> None:
        """After a step that stopped half way, which has changed some recurrent states."""
        if self._recurrent:
            try:
                self._restore(self.length)
            except torch.OutOfMemoryError:  # for the copy of a checkpoint
                self._cut({}, 0)

    def _restore(self, wanted: int) -> None:
        best = max(self._checkpoints, key=lambda each: self._reach_from(each, wanted), default=_Checkpoint(0, {}))
        length = self._reach_from(best, wanted)
        self._cut(self.states | _copied(best.states) if length else {}, length)

    def _cut(self, states: States, length: int) -> None:
        self._checkpoints = [each for each in self._checkpoints if each.length <= length]
        self.visible = None if self.visible is None else self.visible[:length]
        self.hold(states, length)


def most_bytes(shapes: tuple[Shape, ...], length: int) -> int:
    """That a sequence holds with its spare room and its checkpoints, if it has been this long."""
    total, rows = 0, length + max(length // 4, _SPARE_POSITIONS)
    for shape in shapes:
        if isinstance(shape, CacheShape):
            held = (1 + _CHECKPOINTS) * min(rows, shape.window * 5 // 4 + _LONGEST_STEP) if shape.window else rows
            total += held * shape.heads * (2 * shape.key_size + 2 * shape.value_size + 8)
        elif shape:
            values = shape.channels * shape.taps + shape.heads * shape.key_size * shape.value_size
            total += 4 * (1 + _CHECKPOINTS) * values
    return total


def _copied(states: States) -> States:
    return {index: state.copy() if isinstance(state, Recurrence) else state for index, state in states.items()}
