"""Runs steps in C++. A step takes any sequences, each with its own number of new tokens."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packweight.engine.checks import check_decoder, check_ends
from packweight.engine.decoder import Decoder, Ends
from packweight.engine.sequence import Sequence
from packweight.engine.state import state_shape
from packweight.errors import PackweightError
from packweight.kernels.cpu import handle, native

_MISFIT = "the inputs, the mask and the cache do not fit this model or each other"


class Executor:
    """From embeddings to hidden states. Making one raises UnsupportedError for a decoder that it cannot run."""

    def __init__(self, decoder: Decoder) -> None:
        check_decoder(decoder)
        self.decoder = decoder  # keeps the tensors alive, whose addresses C++ holds
        self.shapes = tuple(state_shape(layer.mixer) for layer in decoder.layers)
        self.native = native.Decoder(decoder, handle)

    def hidden_states(
        self,
        sequences: list[Sequence],
        counts: list[int],
        embeddings: Tensor,
        angles: list[Tensor],
        layer_embeddings: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Every tensor has a row for each new token, sequence after sequence. A row of `angles` has the cosines and
        then the sines. With `last_only`, the result has one row for each sequence."""
        decoder, tokens = self.decoder, sum(counts)
        inputs = [embeddings, *angles, *([] if layer_embeddings is None else [layer_embeddings])]
        widths = [decoder.width, *(2 * pairs for pairs in decoder.rotary_pairs)]
        widths += [decoder.layer_inputs.projection.outputs] if decoder.layer_inputs else []
        fits = [each.shape for each in inputs] == [(tokens, width) for width in widths]
        if not fits or len(angles) != len(decoder.rotary_pairs) or not all(each.is_cpu for each in inputs):
            raise PackweightError(_MISFIT)
        inputs = [each.float().contiguous() for each in inputs]
        addresses = [each.data_ptr() for each in inputs]
        hidden = inputs[0].new_empty(len(sequences) if last_only else tokens, decoder.width)
        operands = addresses[0], addresses[-1], addresses[1 : 1 + len(angles)], last_only, hidden.data_ptr()
        self.step(sequences, counts, lambda batch: native.run_embeddings(self.native, batch, *operands))
        return hidden

    def step(self, sequences: list[Sequence], counts: list[int], run: Callable[[Any], None]) -> None:
        fits = all(sequence.shapes == self.shapes for sequence in sequences)
        if not fits or len(set(sequences)) != len(counts) or min(counts) < 1:
            raise PackweightError(_MISFIT)
        batch, lengths = [], [sequence.length for sequence in sequences]
        for sequence, count in zip(sequences, counts, strict=True):
            states, visible = sequence.prepare(count).buffer_info()[0], sequence.visible
            mask = (0, 0) if visible is None else (visible.data_ptr(), len(visible))
            batch.append((states, ctypes.addressof(sequence.counter), count, *mask))
        try:
            run(batch)
        except BaseException as error:
            # Ctrl-C stops only steps in which every sequence has several tokens, and so has just been checkpointed.
            if sequences[0].length == lengths[0] and (min(counts) > 1 or isinstance(error, Exception)):
                for sequence in sequences:
                    sequence.abandon_step()
            raise


class LanguageModel:
    """From tokens to logits. Making one raises UnsupportedError for ends that do not fit."""

    def __init__(self, executor: Executor, ends: Ends) -> None:
        check_ends(executor.decoder, ends)
        self.executor, self.ends = executor, ends
        self.vocabulary, self._logits = ends.embedding.table.outputs, ends.head.outputs
        self._native = native.Ends(ends, handle)

    def logits(self, sequences: list[Sequence], tokens: list[list[int]], positions: list[list[int]]) -> Tensor:
        """Adds each sequence's tokens to it, and returns the logits after its last."""
        counts = list(map(len, tokens))
        ids, places = ([value for row in rows for value in row] for rows in (tokens, positions))
        if counts != list(map(len, positions)) or not ids or min(ids) < 0 or max(ids) >= self.vocabulary:
            raise PackweightError(f"each new token needs a position, and an id from 0 to {self.vocabulary - 1}")
        logits = torch.empty(len(sequences), self._logits, dtype=torch.float32, device="cpu")
        model, operands = (self.executor.native, self._native), (ids, places, True, logits.data_ptr())
        self.executor.step(sequences, counts, lambda batch: native.run_tokens(*model, batch, *operands))
        return logits
