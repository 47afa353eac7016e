"""Cuts a step into passes, and runs them: a decode step as a CUDA graph, and a prompt launch by launch."""

from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packweight.engine.decoder import Decoder, Ends
from packweight.engine.executor import Embedded, Executor, TokenStep
from packweight.engine.gpu.batch import Batch, Extent, Segment, host_table, passes, upload
from packweight.engine.gpu.ends import embed, fingerprint, logits_of
from packweight.engine.gpu.graphs import Graphs
from packweight.engine.gpu.layers import Layers, Rows
from packweight.engine.gpu.mixers import Mixers
from packweight.engine.gpu.products import Products
from packweight.engine.gpu.sampler import GpuSampler
from packweight.engine.sampler import BatchSampler, Sampling
from packweight.engine.sequence import Sequence
from packweight.engine.state import Recurrence, RecurrenceShape
from packweight.errors import PackweightError

PASS_TOKENS = 4096  # bounds the working memory
# A graph serves batches up to a power of two, and lengths up to one of these. The last also serves all longer ones.
_LARGEST_BATCH = 256
_LENGTHS = (256, 1024, 4096)


class OutOfMemoryError(PackweightError, torch.OutOfMemoryError):
    """Code that catches torch's error, and retries with a smaller batch, catches this too."""


class _Job(NamedTuple):
    """The two ends of a step."""

    key: Hashable  # all that their launches depend on
    ids: list[int]
    positions: list[int]
    tensors: list[Tensor]  # with a row for each token
    embed: Callable[[Batch, list[Tensor]], Embedded]
    finish: Callable[[Tensor], Tensor]
    last_only: bool


class GpuExecutor(Executor):
    """`dtype` is that of the products' inputs and results."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype) -> None:
        super().__init__(decoder)
        self._project = Products(dtype, self.device)
        self._layers, self._graphs = Layers(decoder, self._project), Graphs(self.device)
        self._stateful = max(index for index, shape in enumerate(self.shapes) if shape) + 1
        self._is_recurrent = any(isinstance(shape, RecurrenceShape) for shape in self.shapes)

    def path(self) -> str:
        return "triton, CUDA graphs" if self._graphs.in_use else "triton, no CUDA graphs"

    def sampler(self, sampling: Sampling, prompts: list[list[int]], seeds: list[int]) -> BatchSampler:
        return GpuSampler(sampling, prompts, seeds)

    def token_step(self, ends: Ends) -> TokenStep:
        key = fingerprint(ends)
        self._graphs.keep(lambda other: other[0] in (None, key))

        def step(sequences: list[Sequence], counts: list[int], ids: list[int], positions: list[int]) -> Tensor:
            job = _Job(key, ids, positions, [], lambda batch, _: embed(ends, batch), head, last_only=True)
            return self._step(sequences, counts, job)

        def head(hidden: Tensor) -> Tensor:
            return logits_of(ends, self._project, hidden)

        return step

    def _hidden_states(self, sequences: list[Sequence], counts: list[int], inputs: Embedded, last_only: bool) -> Tensor:
        embeddings, angles, own = inputs

        def regroup(_: Batch, tensors: list[Tensor]) -> Embedded:
            return Embedded(tensors[0], tensors[1 : 1 + len(angles)], None if own is None else tensors[-1])

        tensors = [embeddings, *angles, *([] if own is None else [own])]
        return self._step(sequences, counts, _Job(None, [], [], tensors, regroup, lambda hidden: hidden, last_only))

    def _step(self, sequences: list[Sequence], counts: list[int], job: _Job) -> Tensor:
        lengths, started = [sequence.length for sequence in sequences], False
        try:
            segments = [
                Segment(each, each.prepare(new), 0, new, new) for each, new in zip(sequences, counts, strict=True)
            ]
            started = True
            is_decode = max(counts) == 1 and len(counts) <= _LARGEST_BATCH
            result = self._decode(segments, job) if is_decode else self._prefill(segments, job)
            for sequence, length, count in zip(sequences, lengths, counts, strict=True):
                sequence.counter.value = length + count
            return result
        except BaseException as error:
            for sequence, length in zip(sequences if started else (), lengths, strict=False):
                sequence.counter.value = length
                sequence.abandon_step()
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            kept = [sequence.length for sequence in sequences]
            loss = f"The cache has gone back to {min(kept):,} tokens, so give the others again. " * (kept != lengths)
            raise OutOfMemoryError(
                f"{self.device} has no room for a step of {sum(counts):,} tokens after {sum(lengths):,} in a batch of "
                f"{len(counts)}; use a smaller batch, a shorter context or a smaller format. {loss}{error}"
            ) from error

    def _decode(self, segments: list[Segment], job: _Job) -> Tensor:
        rows, length = len(segments), max(segment.position for segment in segments) + 1
        size = 1 << (rows - 1).bit_length()
        extent = Extent(size, size, 1, next((each for each in _LENGTHS if length <= each), _LENGTHS[-1]))

        def compute(inputs: list[Tensor]) -> Tensor:
            batch = Batch(inputs[0], extent)
            embeddings, angles, own = job.embed(batch, inputs[1:])
            mixers, indices = Mixers(self._project, batch, angles, None), range(len(self.shapes))
            return job.finish(
                self._layers.finish(self._layers.run(self._layers.start(embeddings, own), mixers, indices))
            )

        def recurrent_states() -> list[Tensor]:
            states = (state for segment in segments for state in segment.sequence.states.values())
            return [each for state in states if isinstance(state, Recurrence) for each in (state.history, state.memory)]

        tensors = job.tensors if size == rows else [pad(each, (0, 0, 0, size - rows)) for each in job.tensors]
        inputs = [host_table(segments, extent, job.ids, job.positions), *tensors]
        return self._graphs.run((job.key, extent), compute, inputs, rows, recurrent_states)

    def _prefill(self, segments: list[Segment], job: _Job) -> Tensor:
        results, first = [], 0
        for taken in passes(segments, PASS_TOKENS):
            tokens = slice(first, first := first + sum(segment.tokens for segment in taken))
            batch = self._upload(taken, job.ids[tokens], job.positions[tokens])
            embeddings, angles, own = job.embed(batch, [each[tokens] for each in job.tensors])
            mixers = Mixers(self._project, batch, angles, self._padding(taken))
            rows = self._layers.run(self._layers.start(embeddings, own), mixers, range(self._stateful))
            if job.last_only:  # no later layer has a state, so the other tokens have no more effect
                if not any(segment.ends_step for segment in taken):
                    continue
                rows, mixers = self._last_tokens(taken, rows, angles)
            rows = self._layers.run(rows, mixers, range(self._stateful, len(self.shapes)))
            results.append(job.finish(self._layers.finish(rows)))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _upload(self, segments: list[Segment], ids: list[int], positions: list[int]) -> Batch:
        extent = Extent.of(segments)
        return Batch(host_table(segments, extent, ids, positions).to(self.device, non_blocking=True), extent)

    def _last_tokens(self, segments: list[Segment], rows: Rows, angles: list[Tensor]) -> tuple[Rows, Mixers]:
        stops = accumulate(segment.tokens for segment in segments)
        ending = [(each.last_token(), stop - 1) for each, stop in zip(segments, stops, strict=True) if each.ends_step]
        places = upload([place for _, place in ending], torch.int64, self.device)
        batch = self._upload([segment for segment, _ in ending], [], [])
        rows = Rows(rows.hidden[places], *(None if each is None else each[places] for each in rows[1:]))
        return rows, Mixers(self._project, batch, [each[places] for each in angles], None)

    def _padding(self, segments: list[Segment]) -> Tensor | None:
        """As in transformers, which leaves a step of one token alone."""
        masks = [None if each.step_tokens == 1 else each.sequence.visible for each in segments]
        if not self._is_recurrent or all(mask is None for mask in masks):
            return None
        counts = [segment.tokens for segment in segments]
        padding = torch.zeros(sum(counts), dtype=torch.bool, device=self.device)
        for segment, mask, part in zip(segments, masks, padding.split(counts), strict=True):
            if mask is not None:
                known = mask[segment.position : segment.position + segment.tokens]
                part[: len(known)] = ~known
        return padding[:, None]
