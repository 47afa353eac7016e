"""Continuous batching: requests join and leave between steps, and take up the KV caches that others have left."""

import contextvars
import threading
from collections import deque
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from packweight.chat.prompts import Prompt, shared_length
from packweight.server.protocol import ApiError
from packweight.server.runners import ModulesRunner, State

# The tokens of prompts that one step takes, alone and while answers are flowing.
_PIECES = {"cpu": (512, 64), "other": (2048, 512)}
# Fewer tokens are computed again, rather than copied, waited for or kept.
_WORTH_SHARING = 32
# A request starts only if all have room for this many more tokens, so that it is not set aside again at once.
_HEADROOM = 256


class Job(Protocol):
    prompt: Prompt
    tokens: list[int]  # the prompt's, and those chosen so far
    cancelled: bool
    reused: int | None  # tokens that were found in a cache, once it has started

    def advance(self, logits: Tensor) -> bool:
        """Chooses the next token, and says whether it wants another."""

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class _Slot:
    state: State
    tokens: list[int]  # of which the state has seen its length
    peak: int = 0  # a state keeps the room that it once needed
    offset: int = 0  # of positions, after images
    fork_at: int = 0  # where a start that others share ends, if no state could go back there


def _shared(slot: _Slot, job: Job) -> int:
    """The last token has to run, to give logits."""
    return min(shared_length(slot.tokens, job.tokens), len(job.tokens) - 1)


class Scheduler:
    """Only `submit`, `load` and `stop` are for other threads."""

    def __init__(self, runner: ModulesRunner, parallel: int, cache_bytes: int) -> None:
        self._runner, self._parallel, self._cache_bytes = runner, parallel, cache_bytes
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, _Slot] = {}  # the oldest first
        self._idle: list[_Slot] = []  # the least recently used first
        self._jobs: set[Job] = set()
        self._changed, self._stopped = threading.Condition(), False
        # The copy brings the precision and the switch of the fused step.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=True)
        self._thread.start()

    def submit(self, jobs: list[Job]) -> None:
        with self._changed:
            if self._stopped:
                raise _stopping()
            self._waiting.extend(jobs)
            self._jobs.update(jobs)
            self._changed.notify()

    def load(self) -> int:
        """The jobs that run or wait."""
        with self._changed:
            return sum(not job.cancelled for job in self._jobs)

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Fails the jobs that are left, and waits for the current step."""
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join()

    @torch.no_grad()
    def _run(self) -> None:
        try:
            while self._has_work():
                self._admit()
                self._make_room()
                self._step(self._next_tokens())
        finally:
            with self._changed:
                self._stopped = True
                for job in self._jobs:
                    job.fail(_stopping())

    def _has_work(self) -> bool:
        with self._changed:
            for job in [job for job in self._jobs if job.cancelled]:
                self._end(job)
            self._changed.wait_for(lambda: self._jobs or self._stopped)
            return not self._stopped

    def _end(self, job: Job, error: Exception | None = None) -> None:
        with self._changed:
            self._jobs.remove(job)
            slot = self._running.pop(job, None)
            if job in self._waiting:
                self._waiting.remove(job)
        if error is not None:
            job.fail(error)
        elif slot and not job.prompt.images:  # equal tokens do not mean equal images
            self._keep(slot)

    def _keep(self, slot: _Slot) -> None:
        self._idle = [*self._idle[1 - 2 * self._parallel :], slot]

    def _admit(self) -> None:
        with self._changed:
            waiting = list(self._waiting)
        for job in waiting:
            lengths = [len(job.tokens), *(max(slot.peak, len(slot.tokens)) for slot in self._running.values())]
            fits = sum(self._runner.nbytes(length + _HEADROOM) for length in lengths) <= self._cache_bytes
            if self._running and (len(self._running) == self._parallel or not fits):
                return
            try:
                self._start(job)
            except Exception as error:
                self._end(job, error)

    def _start(self, job: Job) -> None:
        if job.prompt.images:
            state, logits, offset = self._runner.start_with_images(job.prompt)
            slot = _Slot(state, job.tokens, offset=offset)
        elif found := self._slot_for(job):
            slot = found
        else:
            return
        with self._changed:
            self._waiting.remove(job)
        self._running[job] = slot
        if job.reused is None:
            job.reused = 0 if job.prompt.images else slot.state.length
        if job.prompt.images and slot.state.length == len(job.tokens):
            self._advance(job, logits)

    def _slot_for(self, job: Job) -> _Slot | None:
        """None if it pays to wait for another job, which is computing the same start."""
        running = [slot for other, slot in self._running.items() if not other.prompt.images]
        shared = {slot: _shared(slot, job) for slot in (*self._idle, *running)}
        reach = {slot: slot.state.reachable(length) for slot, length in shared.items()}
        best = max(reach, key=reach.__getitem__, default=None)
        reused = reach[best] if best else 0
        if any(shared[slot] - max(slot.state.length, reused) >= _WORTH_SHARING for slot in running):
            return None
        longest = max(shared.values(), default=0)
        fork_at = longest if longest - reused >= _WORTH_SHARING else 0
        if best and reused and best in self._idle and best.state.length - reused <= _WORTH_SHARING:
            self._idle.remove(best)
            best.state.roll_back(reused)
            return _Slot(best.state, job.tokens, best.peak, fork_at=fork_at)
        if best and reused >= _WORTH_SHARING:
            if best in self._idle:
                self._idle.append(self._idle.pop(self._idle.index(best)))
            return _Slot(best.state.prefix(reused), job.tokens, fork_at=fork_at)
        return _Slot(self._runner.new_state(), job.tokens, fork_at=fork_at)

    def _make_room(self) -> None:
        """Drops idle caches, and then those of the newest jobs, which compute them again when there is room."""
        for slot in self._running.values():
            slot.peak = max(slot.peak, len(slot.tokens))
        while (
            sum(self._runner.nbytes(slot.peak) for slot in (*self._idle, *self._running.values())) > self._cache_bytes
        ):
            if self._idle:
                del self._idle[0]
            elif len(self._running) > 1:
                with self._changed:
                    self._waiting.appendleft(self._running.popitem()[0])
            else:
                return

    def _next_tokens(self) -> dict[Job, int]:
        """How many each job feeds. Prompts share a piece evenly, so a long one holds up no short one."""
        left = {job: len(slot.tokens) - slot.state.length for job, slot in self._running.items()}
        prompts = sum(count > 1 for count in left.values())
        piece = _PIECES["cpu" if self._runner.device.type == "cpu" else "other"][prompts < len(left)]
        for job, slot in self._running.items():
            to_fork = slot.fork_at - slot.state.length
            left[job] = min(left[job], max(piece // max(prompts, 1), 16), to_fork if to_fork > 0 else left[job])
        return left

    def _step(self, counts: dict[Job, int]) -> None:
        if not counts:
            return
        slots = [self._running[job] for job in counts]
        spans = [
            range(slot.state.length, slot.state.length + n) for slot, n in zip(slots, counts.values(), strict=True)
        ]
        tokens = [slot.tokens[span.start : span.stop] for slot, span in zip(slots, spans, strict=True)]
        positions = [[place + slot.offset for place in span] for slot, span in zip(slots, spans, strict=True)]
        try:
            logits = self._runner.step([slot.state for slot in slots], tokens, positions)
        except Exception as error:
            self._recover(list(counts), error)
            return
        for row, (job, slot) in enumerate(zip(counts, slots, strict=True)):
            if slot.state.length == len(slot.tokens):
                self._advance(job, logits[row : row + 1])
            elif slot.state.length == slot.fork_at:
                self._keep(_Slot(slot.state.prefix(slot.fork_at), slot.tokens[: slot.fork_at], slot.fork_at))

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        """Only a job that fails by itself is ended. A failed step may have taken any state back."""
        self._idle = []  # memory may have run out
        if len(jobs) == 1:
            self._end(jobs[0], error)
            return
        for job in jobs:
            slot = self._running[job]
            slot.state.roll_back(len(slot.tokens) - 1)  # its logits are lost
            if job.prompt.images and slot.state.length < len(job.prompt.ids):
                with self._changed:
                    del self._running[job]
                    self._waiting.appendleft(job)
            else:
                self._step({job: self._next_tokens()[job]})

    def _advance(self, job: Job, logits: Tensor) -> None:
        try:
            if not job.advance(logits):
                self._end(job)
        except Exception as error:
            self._end(job, error)


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping")
