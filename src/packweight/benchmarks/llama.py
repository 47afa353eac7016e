"""llama.cpp's side of the model benchmark, through the C interface that llama-cpp-python binds."""

import logging
import os
import statistics
import time

from packweight.benchmarks.machine import peak_memory
from packweight.benchmarks.workload import Workload, some_tokens

_BATCH_TOKENS = 512  # llama.cpp's own default for one pass


class LlamaSide:
    def __init__(self, path: str, threads: int, work: Workload) -> None:
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        self._api = api = llama_cpp
        self._work = work
        start = time.perf_counter()
        api.llama_backend_init()
        on_cpu = api.llama_model_default_params()
        on_cpu.n_gpu_layers = 0
        model = api.llama_model_load_from_file(os.fsencode(path), on_cpu)
        if not model:
            raise ValueError(f"it cannot load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = work.batch * max(work.longest, 256), work.batch
        settings.n_batch = settings.n_ubatch = _BATCH_TOKENS
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = api.llama_init_from_model(model, settings)
        if not self._context:
            raise ValueError(f"it cannot make room for {work.batch} sequences of {work.longest} tokens")
        self._load_seconds = time.perf_counter() - start
        self._memory = api.llama_get_memory(self._context)
        self._batch = api.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._filled = False
        self._feed(0, 2)  # the first pass touches every page of the weights

    def description(self) -> dict[str, object]:
        return {"version": self._api.__version__, "load_seconds": self._load_seconds, "peak_memory": peak_memory()}

    def prompt_seconds(self) -> float:
        self._api.llama_memory_clear(self._memory, False)
        self._filled = False
        return self._feed(0, self._work.prompt_tokens)

    def step_seconds(self) -> float:
        """The median time of one token for each sequence."""
        work, held = self._work, self._work.depth + 1
        sequences = range(work.batch)
        if not (self._filled and all(self._api.llama_memory_seq_rm(self._memory, s, held, -1) for s in sequences)):
            self._api.llama_memory_clear(self._memory, False)
            for sequence in sequences:
                self._feed(sequence, held)
            self._filled = True
        tokens = [some_tokens(held + work.new_tokens, sequence, self._vocabulary) for sequence in sequences]
        return statistics.median(
            self._decode([(tokens[sequence][position], position, sequence, True) for sequence in sequences])
            for position in range(held, held + work.new_tokens)
        )

    def _feed(self, sequence: int, count: int) -> float:
        tokens = some_tokens(count, sequence, self._vocabulary)
        entries = [(token, position, sequence, position == count - 1) for position, token in enumerate(tokens)]
        return sum(self._decode(entries[at : at + _BATCH_TOKENS]) for at in range(0, count, _BATCH_TOKENS))

    def _decode(self, entries: list[tuple[int, int, int, bool]]) -> float:
        """The seconds of one pass over entries of (token, position, sequence, whether its logits are wanted)."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        start = time.perf_counter()
        if status := self._api.llama_decode(self._context, batch):
            raise ValueError(f"llama_decode returned {status}")
        self._api.llama_synchronize(self._context)
        return time.perf_counter() - start
