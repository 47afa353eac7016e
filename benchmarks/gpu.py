"""Runs the GPU tests, then times the GPU kernels against bfloat16. Weights are synthetic; nothing is downloaded."""

import argparse
import functools
import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig

import packweight as pw
from packweight.formats.layout import ceil_div
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.formats.tiling import TILE_ROWS, arrange
from packweight.models.assemble import build_model, build_skeleton

DENSE = "bfloat16"
DEFAULT_KINDS = ["q4_k", "q4_0", "iq4_xs", "q6_k", "q8_0", "mxfp4", "nf4", "higgs4_p2", "exl2"]
# Seconds from the start. Generation comes before the table, so that a slow machine loses only the table's last kinds.
TESTS_END, TABLE_END = 240, 440
EAGER_TOKENS = 16


class Workload(NamedTuple):
    device: str
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int
    context: int
    tokens: tuple[int, ...]
    rotated_bytes: int  # several times the L2 cache

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        qkv = self.hidden + 2 * self.kv_heads * self.hidden // self.heads
        return {
            "qkv": (qkv, self.hidden),
            "out": (self.hidden, self.hidden),
            "up": (self.mlp, self.hidden),
            "down": (self.hidden, self.mlp),
        }


LLAMA_8B = Workload("cuda", 4096, 14336, 32, 8, 32, 128256, 512, (1, 16, 256, 4096), 256 << 20)
TINY = Workload("cpu", 256, 512, 4, 2, 2, 64, 8, (1, 16), 1 << 16)


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/kernels/triton"]
    if importlib.util.find_spec("xdist"):  # most of the time goes into compiling
        command += ["-n", str(min(os.cpu_count() or 1, 12))]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True) as tests:
        try:
            return tests.wait(TESTS_END) == 0
        except subprocess.TimeoutExpired:
            print(f"\nThe tests did not finish in {TESTS_END} s. Compiled kernels are cached, so run this again.")
            return False
        finally:
            if tests.poll() is None:
                os.killpg(tests.pid, signal.SIGKILL)


def make_weight(kind: str, shape: tuple[int, int], device: str) -> Tensor:
    if kind == DENSE:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)
    tile = arrange(random_matrix(kind, (TILE_ROWS, shape[1])), tiled=True)
    shared = None if tile.shared is None else tile.shared.to(device)
    matrix = replace(tile, rows=tile.rows.to(device).repeat(shape[0] // TILE_ROWS, 1), shared=shared)
    return pw.PackedTensor([matrix], dtype=torch.bfloat16)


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
            print("Out of time. For the rest, run with --no-tests --kinds", *kinds[max(done - 1, 0) :])
            return False
        for name, shape in load.shapes.items():
            size, times = time_products(kind, shape, load)
            pairs = zip(times, dense.setdefault(name, times), strict=True)
            cells = "".join(f"{f'{ours * 1e6:.1f} ({theirs / ours:.2f}x)':>20}" for ours, theirs in pairs)
            print(f"{kind:16}{f'{name} {shape[0]}x{shape[1]}':20}{size / rate * 1e6:8.1f}{cells}", flush=True)
    return True


def decoder_step(kind: str, load: Workload) -> Callable[[], None]:
    """Greedy generation of one token at the end of a full cache, with q, k, v and with gate, up joined."""
    size, device = load.hidden // load.heads, load.device
    shapes = load.shapes | {"up": (2 * load.mlp, load.hidden)}
    layers = [[make_weight(kind, shape, device) for shape in shapes.values()] for _ in range(load.layers)]
    embedding, head = (make_weight(kind, (load.vocabulary, load.hidden), device) for _ in range(2))
    caches = torch.randn(load.layers, 2, load.kv_heads, load.context, size, dtype=torch.bfloat16, device=device)
    gain, cos, sin = (torch.rand(count, dtype=torch.bfloat16, device=device) for count in (load.hidden, size, size))
    token = torch.zeros(1, dtype=torch.int64, device=device)

    def norm(x: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain)

    def step() -> None:
        x = F.embedding(token, embedding)
        for (qkv, out, up, down), cache in zip(layers, caches, strict=True):
            heads = F.linear(norm(x), qkv).view(-1, size)
            turned = heads[: -load.kv_heads]
            torch.addcmul(turned * cos, turned.roll(size // 2, -1), sin, out=turned)
            cache[:, :, -1] = heads[load.heads :].view(2, -1, size)
            queries = heads[: load.heads].view(1, load.kv_heads, -1, size)
            x = x + F.linear(F.scaled_dot_product_attention(queries, cache[:1], cache[1:]).reshape(1, -1), out)
            gate, value = F.linear(norm(x), up).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * value, down)
        torch.argmax(F.linear(norm(x), head), -1, out=token)

    return step


def eager_step_seconds(kind: str, load: Workload) -> float:
    """One token of a stock model's `generate`, which starts every kernel from Python."""
    sizes = {"hidden_size": load.hidden, "intermediate_size": load.mlp, "num_hidden_layers": load.layers}
    heads = {"num_attention_heads": load.heads, "num_key_value_heads": load.kv_heads}
    config = LlamaConfig(vocab_size=load.vocabulary, eos_token_id=None, **sizes, **heads)
    state = {
        name: make_weight(kind, tuple(each.shape), load.device) if each.dim() == 2 else torch.ones(each.shape)
        for name, each in build_skeleton(config).named_parameters()
    }
    model = build_model(config, state, torch.bfloat16, load.device)
    prompt, times = torch.zeros(1, 1, dtype=torch.int64, device=load.device), []
    for _ in range(4):
        begin = time.perf_counter()
        model.generate(prompt, max_new_tokens=EAGER_TOKENS, do_sample=False).tolist()
        times.append(time.perf_counter() - begin)
    return statistics.median(times[1:]) / EAGER_TOKENS


def print_generation(kind: str, load: Workload) -> None:
    print(f"\nGeneration, {load.layers} layers of width {load.hidden}:")
    ways = {
        f"CUDA graph, after {load.context} tokens": lambda each: seconds(decoder_step(each, load), load.device),
        "transformers, eager": lambda each: eager_step_seconds(each, load),
    }
    for way, step_seconds in ways.items():
        dense, packed = step_seconds(DENSE), step_seconds(kind)
        rates = f"{DENSE} {1 / dense:.1f} tokens/s, {kind} {1 / packed:.1f} tokens/s"
        print(f"{way}: {rates} ({dense / packed:.2f}x)", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=DEFAULT_KINDS, help="the first also generates")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--tiny", action="store_true", help="check this script on the CPU; the times mean nothing")
    options, start = parser.parse_args(), time.monotonic()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    load = TINY if options.tiny else LLAMA_8B
    passed = options.no_tests or run_tests()
    print(f"{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad():
        print_generation(options.kinds[0], load)
        complete = print_table(options.kinds, load, start + TABLE_END)
    if not passed:
        print("\nThe tests did not pass, so do not trust these times.")
    return 0 if passed and complete else 1


if __name__ == "__main__":
    sys.exit(main())
