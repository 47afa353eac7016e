"""Timing two sides on one machine, whose speed drifts: take turns, and compare each turn with its neighbour."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

_SHORTEST_SAMPLE = 0.03
_GLANCE = 0.01
_MOST_GLANCES = 50


@dataclass(frozen=True)
class Rates:
    """Medians over the rounds. `ratio` is the median of each round's own ratio."""

    packweight: float
    peer: float | None = None
    ratio: float | None = None


def settle() -> None:
    """Waits for this process's worker threads to stop spinning, so that they take no core from the other side."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - before < _GLANCE / 5:
            return


def seconds_per_call(work: Callable[[], object]) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SHORTEST_SAMPLE or not calls:
        work()
        calls += 1
    return elapsed / calls


def compare(amount: float, ours: Callable[[], float], peer: Callable[[], float] | None, rounds: int) -> Rates:
    """The rates at which both sides get through `amount`, from functions that return the seconds that it took."""
    sides = [ours] if peer is None else [ours, peer]
    rates: list[list[float]] = [[] for _ in sides]
    for turn in range(rounds):
        for side in sorted(range(len(sides)), reverse=turn % 2 == 1):
            settle()
            rates[side].append(amount / sides[side]())
    if peer is None:
        return Rates(statistics.median(rates[0]))
    ratios = [mine / theirs for mine, theirs in zip(*rates, strict=True)]
    return Rates(*map(statistics.median, (*rates, ratios)))


class TokenClock:
    """A streamer that notes when the prompt goes in and when each token comes out."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass
