"""Runs steps, and chooses tokens, in C++."""

import ctypes
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from packweight.engine.decoder import Decoder, Ends
from packweight.engine.executor import Embedded, Executor, TokenStep
from packweight.engine.sampler import BatchSampler, Sampling
from packweight.engine.sequence import Sequence
from packweight.errors import PackweightError
from packweight.kernels.cpu import handle, native


class CpuExecutor(Executor):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._native = native.Decoder(decoder, handle)

    def path(self) -> str:
        return native.path()

    def sampler(self, sampling: Sampling, prompts: list[list[int]], seeds: list[int]) -> BatchSampler:
        return CpuSampler(sampling, prompts, seeds)

    def token_step(self, ends: Ends) -> TokenStep:
        model, outputs = (self._native, native.Ends(ends, handle)), ends.head.outputs

        def step(sequences: list[Sequence], counts: list[int], ids: list[int], positions: list[int]) -> Tensor:
            logits = torch.empty(len(sequences), outputs, dtype=torch.float32, device="cpu")
            _step(
                sequences,
                counts,
                lambda batch: native.run_tokens(*model, batch, ids, positions, True, logits.data_ptr()),
            )
            return logits

        return step

    def _hidden_states(self, sequences: list[Sequence], counts: list[int], inputs: Embedded, last_only: bool) -> Tensor:
        embeddings, angles, layer_embeddings = inputs
        hidden = embeddings.new_empty(len(sequences) if last_only else len(embeddings), self.decoder.width)
        addresses = embeddings.data_ptr(), 0 if layer_embeddings is None else layer_embeddings.data_ptr()
        operands = *addresses, [each.data_ptr() for each in angles], last_only, hidden.data_ptr()
        _step(sequences, counts, lambda batch: native.run_embeddings(self._native, batch, *operands))
        return hidden


def _step(sequences: list[Sequence], counts: list[int], run: Callable[[Any], None]) -> None:
    batch, length = [], sequences[0].length
    for sequence, count in zip(sequences, counts, strict=True):
        states, visible = sequence.prepare(count).buffer_info()[0], sequence.visible
        mask = (0, 0) if visible is None else (visible.data_ptr(), len(visible))
        batch.append((states, ctypes.addressof(sequence.counter), count, *mask))
    try:
        run(batch)
    except BaseException as error:
        # Ctrl-C stops only steps in which every sequence has several tokens, and so has just been checkpointed.
        if sequences[0].length == length and (min(counts) > 1 or isinstance(error, Exception)):
            for sequence in sequences:
                sequence.abandon_step()
        raise


class CpuSampler:
    def __init__(self, sampling: Sampling, prompts: list[list[int]], seeds: list[int]) -> None:
        self._native, self._penalises = native.Sampling(sampling, None), sampling.penalises
        self._randoms = list(map(random.Random, seeds))
        self._counts = [dict.fromkeys(prompt if self._penalises else (), 0) for prompt in prompts]

    def choose(self, logits: Tensor, rows: list[int], suppressed: Iterable[int] = ()) -> list[int]:
        if logits.dtype != torch.float32 or not logits.is_cpu or logits.shape[:-1] != (len(rows),):
            raise PackweightError("the sampler takes a row of float32 logits on the CPU for each sequence")
        logits, tokens, suppressed = logits.contiguous(), [], list(suppressed)
        size = logits.shape[1]
        for place, row in enumerate(rows):
            counts, chance = self._counts[row], self._randoms[row].random()
            token = native.sample(logits.data_ptr() + 4 * size * place, size, self._native, counts, suppressed, chance)
            if self._penalises:
                counts[token] = counts.get(token, 0) + 1
            tokens.append(token)
        return tokens
