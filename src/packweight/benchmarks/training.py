"""One LoRA training step, beside bitsandbytes and dense float32."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from packweight.benchmarks.child import WITHOUT_PEER, in_child
from packweight.benchmarks.machine import forget_peak_memory, peak_memory
from packweight.benchmarks.workload import some_tokens
from packweight.errors import PackweightError
from packweight.kernels.precision import precision
from packweight.models.continuation import context_limit

RANK = 16
OURS = "packweight"

Load = Callable[[], Any]  # picklable, since it runs in the child


def load_peer(folder: str, dtype: torch.dtype, device: torch.device, nf4: bool) -> Any:
    """The model as transformers alone loads it: dense, or with the QLoRA paper's settings of bitsandbytes."""
    import transformers

    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    if nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for weight in model.parameters():
        if weight.is_floating_point():  # one view of the file would keep all of it resident, and counted
            weight.data = weight.data.clone()
    return model


class Side:
    def __init__(self, load: Load, tokens: int, threads: int, exact: bool) -> None:
        from peft import LoraConfig, get_peft_model

        torch.set_num_threads(threads)
        torch.manual_seed(0)
        model = load()
        if (limit := context_limit(model)) and tokens > limit:
            raise PackweightError(f"the model's context holds {limit} tokens, not {tokens}; lower --train-tokens")
        self._ids = torch.tensor([some_tokens(tokens, 0, model.config.get_text_config().vocab_size)]).to(model.device)
        self._model = get_peft_model(model, LoraConfig(r=RANK, target_modules="all-linear")).train()
        self._optimizer = torch.optim.AdamW([each for each in self._model.parameters() if each.requires_grad], lr=1e-4)
        self._exact = exact

    def _step(self) -> tuple[float, float]:
        """Its seconds and its loss."""
        start = time.perf_counter()
        with precision("exact" if self._exact else "fast"):
            loss = self._model(input_ids=self._ids, labels=self._ids, use_cache=False).loss
            loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        value = loss.item()  # waits for an accelerator
        return time.perf_counter() - start, value

    def measure(self, rounds: int) -> dict[str, Any]:
        on_cpu = self._ids.is_cpu
        gc.collect()
        forget_peak_memory() if on_cpu else torch.accelerator.reset_peak_memory_stats(self._ids.device)
        _, first_loss = self._step()  # it also makes the optimizer's state
        seconds = statistics.median(self._step()[0] for _ in range(rounds))
        memory = peak_memory() if on_cpu else torch.accelerator.max_memory_allocated(self._ids.device)
        return {"step_seconds": seconds, "peak_memory": memory, "first_loss": first_loss}


def measure_training(
    sides: Mapping[str, Load], tokens: int, rounds: int, exact: bool, report: Callable[[str, int, int], None]
) -> dict[str, dict[str, Any]]:
    """The sides run one after the other: together, their activations would not fit where one side's do."""
    results = {}
    for done, (name, load) in enumerate(sides.items()):
        report(f"training with {name}", done, len(sides))
        factory = functools.partial(Side, load, tokens, torch.get_num_threads(), exact)
        with in_child(factory, name, "" if name == OURS else WITHOUT_PEER) as call:
            results[name] = call("measure", rounds)
    return results
