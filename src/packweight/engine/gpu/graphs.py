"""Captures a step as a CUDA graph the first time, and replays it from then on."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Compute = Callable[[list[Tensor]], Tensor]

_one_capture = threading.Lock()  # torch allows no more in a process


class _Captured(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    result: Tensor


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(work: Callable[[], Tensor], device: torch.device, pool: Any) -> tuple[Any, Tensor]:
    """`torch.cuda.graph` would stay on its own stream after a failure."""
    with _one_capture, torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
        torch.cuda.empty_cache()  # a graph cannot take the memory that the allocator holds back
        collects = gc.isenabled()
        gc.disable()  # freeing another graph or a kernel would spoil the capture
        try:
            return _record(work, pool)
        except Exception:
            # After a spoilt capture, torch draws no random numbers until another has ended well.
            with contextlib.suppress(RuntimeError):
                _record(lambda: torch.zeros(1, device=device), None)
            raise
        finally:
            if collects:
                gc.enable()


def _record(work: Callable[[], Tensor], pool: Any) -> tuple[Any, Tensor]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return graph, work()
    finally:
        graph.capture_end()


class Graphs:
    """One model's graphs. They share their working memory, so threads take turns."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._captured: dict[Hashable, _Captured] = {}
        self._too_large: set[Hashable] = set()  # for the memory that was free
        self._stream: torch.cuda.Stream | None = None
        self.in_use = can_capture(device)

    def keep(self, is_wanted: Callable[[Any], bool]) -> None:
        with self._lock:
            self._captured = {key: each for key, each in self._captured.items() if is_wanted(key)}

    def run(
        self, key: Hashable, compute: Compute, inputs: list[Tensor], rows: int, states: Callable[[], list[Tensor]]
    ) -> Tensor:
        """The first `rows` of `compute(inputs)`, whose launches depend only on the key. Inputs may be on the host.

        `states` lists the tensors that a second run of the step would change again.
        """
        # What is made in inference mode could not be written outside it later.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._follow_last_stream()
            if captured := self._captured.get(key):
                for target, given in zip(captured.inputs, inputs, strict=True):
                    target.copy_(given, non_blocking=True)
                captured.graph.replay()
                return captured.result[:rows].clone()
            inputs = [each.to(self._device, non_blocking=True, copy=True) for each in inputs]
            if self.in_use and key not in self._too_large:
                return self._first_run(key, compute, inputs, rows, states())
            return compute(inputs)[:rows]

    def _follow_last_stream(self) -> None:
        if self._device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(self._device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def _first_run(
        self, key: Hashable, compute: Compute, inputs: list[Tensor], rows: int, states: list[Tensor]
    ) -> Tensor:
        """The plain step compiles the kernels, and gives the result that the graph has to repeat."""
        saved = [state.clone() for state in states]
        expected = compute(inputs)[:rows]
        pool = next((each.graph.pool() for each in self._captured.values()), None)
        try:
            graph, result = capture(lambda: compute(inputs), self._device, pool)
            _copy(states, saved)
            graph.replay()
            if torch.allclose(result[:rows], expected, rtol=0, atol=0, equal_nan=True):
                self._captured[key] = _Captured(graph, inputs, result)
                return expected
            problem = "its CUDA graph gave other results"
        except torch.OutOfMemoryError:
            problem = ""
        except Exception as error:  # drivers, allocators and profilers each fail in their own way
            problem = f"it could not be captured in a CUDA graph ({error!s:.300})"
        if problem:
            self.in_use, self._captured = False, {}
        else:
            self._too_large.add(key)
            problem = f"there was no memory for the CUDA graph of a batch of {rows}"
        _copy(states, saved)
        expected = compute(inputs)[:rows]
        warnings.warn(f"packweight launches the decode step from Python, which is slower: {problem}", stacklevel=1)
        return expected


@torch.inference_mode()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
