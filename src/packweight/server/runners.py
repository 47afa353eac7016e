"""A step for several conversations: as one batch on the engine, or one after the other on the ordinary modules."""

import copy
import inspect
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from packweight.chat.prompts import Prompt
from packweight.engine.checks import UnsupportedError
from packweight.engine.cpu import CpuSampler
from packweight.engine.executor import LanguageModel
from packweight.engine.sampler import BatchSampler, Sampling
from packweight.engine.sequence import most_bytes
from packweight.errors import PackweightError
from packweight.models.continuation import cache_name, placed
from packweight.models.fused.cache import linked
from packweight.models.fused.forward import language_model


class State(Protocol):
    """One conversation's KV cache, as the engine's Sequence is."""

    @property
    def length(self) -> int: ...

    def reachable(self, wanted: int) -> int: ...

    def roll_back(self, wanted: int) -> None: ...

    def prefix(self, wanted: int) -> "State": ...


class _ModulesState:
    def __init__(self, cache: Any = None, length: int = 0) -> None:
        self.cache, self.length = cache, length

    def reachable(self, wanted: int) -> int:
        if wanted >= self.length:
            return self.length
        return wanted if all(type(layer) is DynamicLayer for layer in self.cache.layers) else 0

    def roll_back(self, wanted: int) -> None:
        length = self.reachable(wanted)
        if 0 < length < self.length:
            self.cache.crop(length - self.length)
        self.cache, self.length = self.cache if length else None, length

    def prefix(self, wanted: int) -> "_ModulesState":
        twin = copy.deepcopy(self)
        twin.roll_back(wanted)
        return twin


class ModulesRunner:
    path = "one request after the other"
    device = torch.device("cpu")  # of the logits

    def __init__(self, model: Any) -> None:
        self._model, self._cache_name = model, cache_name(model)
        self._parameters = inspect.signature(model.forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {})
        if self._cache_name not in self._parameters:
            raise PackweightError(f"a {type(model).__name__} keeps no KV cache of the usual kind, and cannot be served")

    def new_state(self) -> State:
        return _ModulesState()

    def step(self, states: list[Any], tokens: list[list[int]], positions: list[list[int]]) -> Tensor:
        """Adds each state's tokens to it, and returns the float32 logits after its last."""
        rows = []
        for state, ids, places in zip(states, tokens, positions, strict=True):
            given = {"input_ids": ids} | ({"position_ids": places} if "position_ids" in self._parameters else {})
            inputs = {name: torch.tensor([values], device=self._model.device) for name, values in given.items()}
            # A step that fails leaves the cache half written.
            cache, length, state.cache, state.length = state.cache, state.length, None, 0
            output = self._model(**inputs, **{self._cache_name: cache}, **self._options)
            state.cache, state.length = output[self._cache_name], length + len(ids)
            rows.append(output.logits[0, -1])
        return torch.stack(rows).to(self.device, torch.float32)

    def start_with_images(self, prompt: Prompt) -> tuple[State, Tensor, int]:
        """The state and the logits after the prompt, and how far later positions lie from the count of tokens."""
        model = self._model
        ids, images = torch.tensor([prompt.ids], device=model.device), placed(prompt.images, model)
        options = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "output_logits": True}
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **images | options
        )
        offset = getattr(model.model, "rope_deltas", None)
        state = self._state_of(output[self._cache_name], len(prompt.ids))
        return state, output.logits[0].to(self.device, torch.float32), 0 if offset is None else int(offset)

    def _state_of(self, cache: Any, length: int) -> State:
        return _ModulesState(cache, length)

    def nbytes(self, length: int) -> int:
        """At most, for a state that has been this long."""
        if not hasattr(self, "_sizes"):
            state = _ModulesState()
            self._sizes = [self._size_after_token(state) for _ in range(2)]
        first, second = self._sizes
        return first + (second - first) * length

    def _size_after_token(self, state: _ModulesState) -> int:
        self.step([state], [[0]], [[state.length]])
        values = [value for layer in state.cache.layers for value in vars(layer).values()]
        values += [each for value in values if isinstance(value, dict) for each in value.values()]
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def sampler(self, sampling: Sampling, prompt: list[int], seed: int) -> BatchSampler:
        return CpuSampler(sampling, [prompt], [seed])


class EngineRunner(ModulesRunner):
    """Images still go through the model's own `generate`."""

    path = "requests in one batch"

    def __init__(self, model: Any, engine: LanguageModel) -> None:
        super().__init__(model)
        self._engine, self._executor, self.device = engine, engine.executor, engine.executor.device

    def new_state(self) -> State:
        return self._executor.sequence()

    def step(self, states: list[Any], tokens: list[list[int]], positions: list[list[int]]) -> Tensor:
        return self._engine.logits(states, tokens, positions)

    def _state_of(self, cache: Any, length: int) -> State:
        return linked(cache, self._executor, 1, self._model.dtype).sequences[0]

    def nbytes(self, length: int) -> int:
        return most_bytes(self._executor.shapes, length)

    def sampler(self, sampling: Sampling, prompt: list[int], seed: int) -> BatchSampler:
        return self._executor.sampler(sampling, [prompt], [seed])


def runner_for(model: Any, context: int) -> ModulesRunner:
    try:
        return EngineRunner(model, language_model(model, last_position=context - 2))
    except UnsupportedError:
        return ModulesRunner(model)
