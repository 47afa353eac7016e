"""`model.generate` with packed weights, beside dense bfloat16 both eager and with transformers' compiled static cache.

Most of the time goes into compiling, so each model has a process of its own. They warm up together, and are timed in
turn.
"""

import itertools
import multiprocessing
import statistics
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from gpu_weights import DENSE, make_model
from transformers import AutoConfig, CompileConfig

import packweight as pw
from packweight.benchmarks.timing import TokenClock

_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
_DENSE_WAYS: dict[str, dict[str, Any]] = {
    "eager": {},
    "compiled": {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)},
}
_ROUNDS = 3


class Workload(NamedTuple):
    device: str
    models: dict[str, dict[str, Any]]
    batches: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int


def _shape(model_type: str, *sizes: int, **more: int) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return {"model_type": model_type, "eos_token_id": None, **dict(zip(names, sizes, strict=True)), **more}


_MODELS = {
    "Llama-8B": _shape("llama", 4096, 14336, 32, 32, 8, vocab_size=128256),
    "OLMoE-1B-7B": _shape("olmoe", 2048, 1024, 16, 16, 16, vocab_size=50304, num_experts=64, num_experts_per_tok=8),
}
_TINY_MODELS = {
    "Llama": _shape("llama", 256, 256, 1, 4, 2, vocab_size=64),
    "OLMoE": _shape("olmoe", 256, 256, 1, 4, 4, vocab_size=64, num_experts=4, num_experts_per_tok=2),
}
FULL, TINY = Workload("cuda", _MODELS, (1, 16), 512, 64), Workload("cpu", _TINY_MODELS, (1, 2), 8, 2)


class Rates(NamedTuple):
    prompt: float  # tokens a second, over the whole batch
    generation: float


_model: Any = None  # this process's


def _generate(load: Workload, batch: int, options: dict[str, Any]) -> Rates:
    ids, clock = torch.randint(_model.config.vocab_size, (batch, load.prompt_tokens), device=load.device), TokenClock()
    # A stop token that never comes keeps the cost of looking for one.
    settings = {"eos_token_id": _model.config.vocab_size, "pad_token_id": 0, **_SAMPLING, **options}
    _model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=load.new_tokens + 1, streamer=clock, **settings
    )
    prompt, *steps = (after - before for before, after in itertools.pairwise(clock.times))
    return Rates(ids.numel() / prompt, batch / statistics.median(steps))


def _measure(load: Workload, kind: str, rounds: int) -> dict[tuple[str, int], Rates | str]:
    """For each way and batch, the median rates or what went wrong."""
    results: dict[tuple[str, int], Rates | str] = {}
    for way, options in (_DENSE_WAYS if kind == DENSE else {kind: {}}).items():
        for batch in load.batches:
            try:
                runs = [_generate(load, batch, options) for _ in range(rounds)]
                results[way, batch] = Rates(*map(statistics.median, zip(*runs, strict=True)))
            except Exception as error:  # the other figures are still of use
                results[way, batch] = f"{type(error).__name__}: {error!s:.300}"
    return results


def _warm_up(load: Workload, name: str, kind: str) -> str:
    global _model
    torch.manual_seed(0)
    _model = make_model(AutoConfig.for_model(**load.models[name]), kind, load.device)
    _measure(load, kind, 2)  # transformers' compiled step records its graphs in the second call
    return pw.execution_path(_model)


class Generation(ExitStack):
    """Making one starts the warm-up."""

    def __init__(self, load: Workload, kind: str) -> None:
        super().__init__()
        self._load, self._kind = load, kind
        sides = [(name, each) for name in load.models for each in (DENSE, kind)]
        self._pools = {side: self.enter_context(multiprocessing.get_context("spawn").Pool(1)) for side in sides}
        self._warming = {side: pool.apply_async(_warm_up, (load, *side)) for side, pool in self._pools.items()}

    def print(self, warm_by: float) -> bool:
        """Whether every figure was measured."""
        paths = {}
        for side, warming in self._warming.items():
            try:
                paths[side] = warming.get(max(warm_by - time.monotonic(), 0))
            except Exception as error:
                print(
                    f"\n{' in '.join(side)} did not warm up: {error!r}. Compiled kernels are cached, so run this again."
                )
                self._pools.pop(side).terminate()
        load, complete = self._load, len(paths) == len(self._warming)
        print(f"\nTokens a second in generate, sampling {load.new_tokens} after a prompt of {load.prompt_tokens}.")
        for name in load.models:
            results: dict[tuple[str, int], Rates | str] = {}
            for kind in (DENSE, self._kind):
                if (name, kind) in paths:
                    results |= self._pools[name, kind].apply(_measure, (load, kind, _ROUNDS))
            print(f"\n{name}: {self._kind} runs on {paths.get((name, self._kind))}")
            print(f"{'':20}{'batch':>6}{'prompt':>10}{'generation':>12}  of the best {DENSE}")
            for (way, batch), rates in sorted(results.items(), key=lambda item: item[0][1]):
                label = f"{DENSE} {way}" if way in _DENSE_WAYS else way
                print(
                    f"{label:20}{batch:6}{_cells(rates, [results.get((each, batch)) for each in _DENSE_WAYS])}",
                    flush=True,
                )
                complete &= isinstance(rates, Rates)
        return complete


def _cells(rates: Rates | str, dense: list[Rates | str | None]) -> str:
    if isinstance(rates, str):
        return f"  {rates}"
    best = max((each.generation for each in dense if isinstance(each, Rates)), default=None)
    return f"{rates.prompt:10.0f}{rates.generation:12.1f}" + (f"  {rates.generation / best:.2f}x" if best else "")
