"""A whole model's speed through its ordinary `generate`, beside llama.cpp's."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packweight.architectures.sizes import head_size, layer_config
from packweight.benchmarks.child import in_child
from packweight.benchmarks.llama import LlamaSide
from packweight.benchmarks.machine import cpu_limits, peak_memory
from packweight.benchmarks.timing import TokenClock, compare
from packweight.benchmarks.workload import Workload, some_tokens
from packweight.errors import PackweightError
from packweight.models.continuation import Continuation, context_limit

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts")


class OurSide:
    def __init__(self, model: "PreTrainedModel", work: Workload) -> None:
        self._model, self._work = model, work
        self._vocabulary = model.config.get_text_config().vocab_size
        self._continuation = Continuation(model)
        # A stop token that never comes keeps the cost of looking for one.
        self._settings = {"do_sample": False, "eos_token_id": self._vocabulary, "pad_token_id": 0, **work.sampling}
        Continuation(model).generate(self._ids(1, 2), max_new_tokens=2, **self._settings)

    def _ids(self, batch: int, count: int) -> Tensor:
        return torch.tensor([some_tokens(count, sequence, self._vocabulary) for sequence in range(batch)])

    def prompt_seconds(self) -> float:
        ids, start = self._ids(1, self._work.prompt_tokens), time.perf_counter()
        Continuation(self._model).generate(ids, max_new_tokens=1, **self._settings).cpu()
        return time.perf_counter() - start

    def step_seconds(self) -> float:
        """The median time from one token to the next. Later rounds find the context in the cache."""
        work, clock = self._work, TokenClock()
        ids = self._ids(work.batch, work.depth + 1)
        self._continuation.generate(ids, max_new_tokens=work.new_tokens + 1, streamer=clock, **self._settings)
        return statistics.median(after - before for before, after in itertools.pairwise(clock.times[1:]))


def bytes_per_step(model: "PreTrainedModel", work: Workload) -> float:
    """What one step of generation must read: the weights in use, and keys and values of 16 bits."""
    config = model.config.get_text_config()
    head = model.get_output_embeddings().weight
    looked_up = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)} - {id(head)}
    top_k = next((count for name in _TOP_K_NAMES if (count := getattr(config, name, None))), None)
    total = 0.0
    for name, weight in model.named_parameters():
        if top_k and weight.dim() == 3 and "experts" in name:
            unused = (1 - top_k / weight.shape[0]) ** work.batch  # if routing is even
            total += weight.nbytes * (1 - unused)
        elif id(weight) not in looked_up:
            total += weight.nbytes
    context = work.depth + work.new_tokens / 2
    return total + work.batch * sum(_cache_bytes(config, layer, context) for layer in range(config.num_hidden_layers))


def _cache_bytes(config: Any, layer: int, context: float) -> float:
    kind = config.layer_types[layer] if getattr(config, "layer_types", None) else "full_attention"
    config = layer_config(config, layer)
    if kind in ("linear_attention", "conv") or not hasattr(config, "num_attention_heads"):
        return 0
    if kind == "sliding_attention":
        context = min(context, getattr(config, "sliding_window", 0) or context)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return context * heads * head_size(config) * 2 * 2


def measure_model(
    model: "PreTrainedModel",
    peer_file: str | None,
    work: Workload,
    rounds: int,
    report: Callable[[str, int, int], None],
) -> dict[str, Any]:
    """Rates are tokens a second, over all the sequences of a batch."""
    limit = context_limit(model)
    if limit and work.longest > limit:
        raise PackweightError(
            f"the model's context holds {limit} tokens, not {work.longest}; "
            "lower --prompt-tokens, --depth or --new-tokens"
        )
    ours = OurSide(model, work)
    result: dict[str, Any] = {"prompt": None, "generation": None}
    stages = [
        ("prompt", "prompt_seconds", work.prompt_tokens),
        ("generation", "step_seconds", work.new_tokens and work.batch),
    ]
    factory = functools.partial(LlamaSide, str(peer_file), torch.get_num_threads(), work)
    with in_child(factory) if peer_file else contextlib.nullcontext() as peer:
        if peer:
            peer("description")  # it loads now, rather than while our side is timed
        for done, (stage, method, tokens) in enumerate(stages):
            if tokens:
                report(f"timing {stage}", done, len(stages))
                theirs = functools.partial(peer, method) if peer else None
                result[stage] = asdict(compare(tokens, getattr(ours, method), theirs, rounds))
        result["peer"] = {"file": peer_file, **peer("description")} if peer else None
    result["peak_memory"] = peak_memory()  # before the bandwidth test adds its buffer
    bandwidth = cpu_limits()["bandwidth"] if model.device.type == "cpu" else None
    step = bytes_per_step(model, work)
    ceiling = bandwidth and work.batch * bandwidth / step
    return result | {"bytes_per_step": round(step), "bandwidth": bandwidth, "generation_limit": ceiling}
