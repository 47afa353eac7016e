"""What every device's executor offers. A step takes any sequences, each with its own number of new tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from packweight.engine.checks import check_decoder, check_ends, device_of, require
from packweight.engine.decoder import Decoder, Ends
from packweight.engine.sampler import BatchSampler, Sampling
from packweight.engine.sequence import Sequence
from packweight.engine.state import state_shape
from packweight.errors import PackweightError

_MISFIT = "the inputs, the mask and the cache do not fit this model or each other"


class Embedded(NamedTuple):
    """Each tensor is contiguous float32, with a row for each new token, sequence after sequence."""

    embeddings: Tensor
    angles: list[Tensor]  # a row has the cosines and then the sines
    layer_embeddings: Tensor | None


# From the sequences, their numbers of new tokens, and all new ids and positions, to each sequence's last logits.
TokenStep = Callable[[list[Sequence], list[int], list[int], list[int]], Tensor]


class Executor(ABC):
    """From embeddings to hidden states. Making one raises UnsupportedError for a decoder that it cannot run."""

    def __init__(self, decoder: Decoder) -> None:
        self.device = device_of(decoder)
        check_decoder(decoder)
        self.decoder = decoder  # keeps the tensors alive, whose addresses the kernels hold
        self.shapes = tuple(state_shape(layer.mixer) for layer in decoder.layers)

    def sequence(self, reaches: Mapping[int, int] | None = None, reversible: bool = True) -> Sequence:
        return Sequence(self.shapes, self.device, reaches, reversible)

    def hidden_states(
        self,
        sequences: list[Sequence],
        counts: list[int],
        embeddings: Tensor,
        angles: list[Tensor],
        layer_embeddings: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """The tensors are as in `Embedded`. With `last_only`, the result has one row for each sequence."""
        decoder = self.decoder
        inputs = [embeddings, *angles, *([] if layer_embeddings is None else [layer_embeddings])]
        widths = [decoder.width, *(2 * pairs for pairs in decoder.rotary_pairs)]
        widths += [decoder.layer_inputs.projection.outputs] if decoder.layer_inputs else []
        fits = [(each.shape, each.device) for each in inputs] == [((sum(counts), size), self.device) for size in widths]
        if not fits or len(angles) != len(decoder.rotary_pairs):
            raise PackweightError(_MISFIT)
        self.check_step(sequences, counts)
        first, *rest = (each.float().contiguous() for each in inputs)
        embedded = Embedded(first, rest[: len(angles)], None if layer_embeddings is None else rest[-1])
        return self._hidden_states(sequences, counts, embedded, last_only)

    def check_step(self, sequences: list[Sequence], counts: list[int]) -> None:
        if not all(map(self.fits, sequences)) or len(set(sequences)) != len(counts) or min(counts) < 1:
            raise PackweightError(_MISFIT)

    def fits(self, sequence: Sequence) -> bool:
        return sequence.shapes == self.shapes and sequence.device == self.device

    @abstractmethod
    def path(self) -> str:
        """What runs the steps, in a few words for users."""

    @abstractmethod
    def sampler(self, sampling: Sampling, prompts: list[list[int]], seeds: list[int]) -> BatchSampler: ...

    @abstractmethod
    def token_step(self, ends: Ends) -> TokenStep:
        """The caller keeps `ends` alive."""

    @abstractmethod
    def _hidden_states(
        self, sequences: list[Sequence], counts: list[int], inputs: Embedded, last_only: bool
    ) -> Tensor: ...


class LanguageModel:
    """From tokens to logits. Making one raises UnsupportedError for ends that do not fit."""

    def __init__(self, executor: Executor, ends: Ends) -> None:
        require(device_of(ends) == executor.device, "the embedding and the head are not on the layers' device")
        check_ends(executor.decoder, ends)
        self.executor, self.ends, self.vocabulary = executor, ends, ends.embedding.table.outputs
        self._step = executor.token_step(ends)

    def logits(self, sequences: list[Sequence], tokens: list[list[int]], positions: list[list[int]]) -> Tensor:
        """Adds each sequence's tokens to it, and returns the float32 logits after its last."""
        counts = list(map(len, tokens))
        ids, places = ([value for row in rows for value in row] for rows in (tokens, positions))
        if counts != list(map(len, positions)) or not ids or min(ids) < 0 or max(ids) >= self.vocabulary:
            raise PackweightError(f"each new token needs a position, and an id from 0 to {self.vocabulary - 1}")
        self.executor.check_step(sequences, counts)
        return self._step(sequences, counts, ids, places)
