"""Single products, beside bfloat16 and the bandwidth floor."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from gpu_weights import DENSE, make_weight
from torch import Tensor

from packweight.formats.layout import ceil_div

_CALLS = 1000


class Workload(NamedTuple):
    device: str
    shapes: dict[str, tuple[int, int]]
    tokens: tuple[int, ...]
    rotated_bytes: int  # several times the L2 cache


_LLAMA_8B = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (14336, 4096), "down": (4096, 14336)}
FULL = Workload("cuda", _LLAMA_8B, (1, 16, 256, 4096), 256 << 20)
TINY = Workload("cpu", {"up": (512, 256), "down": (256, 512)}, (1, 16), 1 << 16)


def seconds(work: Callable[[], object], device: str) -> float:
    """The median of five runs. On a GPU they replay a CUDA graph, so Python takes no part."""
    work()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
    times = []
    for _ in range(5):
        if device == "cuda":
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the device busy while the timed replay is submitted
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop) / 1e3)
        else:
            begin = time.perf_counter()
            work()
            times.append(time.perf_counter() - begin)
    return statistics.median(times)


def bandwidth(load: Workload) -> float:
    """Bytes per second that a large copy reads and writes."""
    source = torch.rand(load.rotated_bytes, device=load.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source), load.device)


def time_products(kind: str, shape: tuple[int, int], load: Workload) -> tuple[int, list[float]]:
    """The bytes of one weight, and the seconds of one product for each number of tokens."""
    weights = [make_weight(kind, shape, load.device)]
    weights += [weights[0].clone() for _ in range(ceil_div(load.rotated_bytes, weights[0].nbytes) - 1)]

    def multiply(x: Tensor) -> None:
        for weight in weights:
            F.linear(x, weight)

    inputs = (torch.randn(tokens, shape[1], dtype=torch.bfloat16, device=load.device) for tokens in load.tokens)
    return weights[0].nbytes, [seconds(functools.partial(multiply, x), load.device) / len(weights) for x in inputs]


def print_table(kinds: list[str], load: Workload, deadline: float) -> bool:
    rate = bandwidth(load)
    print(f"\nMicroseconds for one product (and speed relative to {DENSE}). Floor: its bytes at {rate / 1e9:.0f} GB/s.")
    print(f"{'type':16}{'shape':20}{'floor':>8}" + "".join(f"{f'{tokens} rows':>20}" for tokens in load.tokens))
    dense: dict[str, list[float]] = {}
    for done, kind in enumerate([DENSE, *kinds]):
        if time.monotonic() > deadline:
            print("Out of time. For the rest, run with --no-tests --no-generation --kinds", *kinds[max(done - 1, 0) :])
            return False
        for name, shape in load.shapes.items():
            size, times = time_products(kind, shape, load)
            pairs = zip(times, dense.setdefault(name, times), strict=True)
            cells = "".join(f"{f'{ours * 1e6:.1f} ({theirs / ours:.2f}x)':>20}" for ours, theirs in pairs)
            print(f"{kind:16}{f'{name} {shape[0]}x{shape[1]}':20}{size / rate * 1e6:8.1f}{cells}", flush=True)
    return True


def print_host_time(kind: str, device: str) -> None:
    """The weight is so small that the device keeps up."""
    x, cells = torch.randn(1, 256, dtype=torch.bfloat16, device=device), []
    for each in (DENSE, kind):
        weight = make_weight(each, (16, 256), device)
        F.linear(x, weight).cpu()
        start = time.perf_counter()
        for _ in range(_CALLS):
            F.linear(x, weight)
        cells.append(f"{each} {(time.perf_counter() - start) / _CALLS * 1e6:.1f}")
    print(f"\nMicroseconds of Python for one F.linear: {', '.join(cells)}", flush=True)
