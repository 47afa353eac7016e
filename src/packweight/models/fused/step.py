"""One forward pass of a decoder on the engine, with the stock embedding and rotary modules before it."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs
from transformers.cache_utils import DynamicCache

from packweight.architectures.families import FAMILIES
from packweight.engine.checks import UnsupportedError, require
from packweight.engine.devices import executor_for, is_native
from packweight.engine.sequence import Sequence
from packweight.kernels import COMPUTE_DTYPES
from packweight.models.fused.cache import is_served, linked
from packweight.models.fused.describe import check_position, describe, rotary_kinds, rotary_module
from packweight.models.fused.masks import is_plain, padding_of

_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "per_layer_inputs")
CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")
# Without a cache, rows run together only up to this many tokens, and their keys and values are then dropped.
_UNCACHED_TOKENS = 512


class Step:
    """Holds for as long as the decoder's layers and config are unchanged. Making one may raise UnsupportedError."""

    def __init__(self, decoder: Any) -> None:
        config, self.executor = decoder.config, executor_for(describe(decoder), decoder.dtype)
        self._family, self._rotary_kinds = FAMILIES[config.model_type], rotary_kinds(decoder)
        self._positional = tuple(inspect.signature(type(decoder).forward).parameters)[1:-1]
        self._cache_name = "cache" if "cache" in self._positional else "past_key_values"
        self._defaults = {name: getattr(config, name, False) for name in (*_OUTPUT_FLAGS, "use_cache", "return_dict")}
        home = sys.modules[type(decoder).__module__]
        self._output = getattr(home, self._family.output, modeling_outputs.BaseModelOutputWithPast)

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the stock method would return, or None, with nothing changed, for a call that is its to serve."""
        arguments = dict(zip(self._positional, args, strict=False), **kwargs)
        try:
            return self._serve(decoder, {name: value for name, value in arguments.items() if value is not None})
        except UnsupportedError:
            return None

    def _serve(self, decoder: Any, arguments: dict[str, Any]) -> Any:
        given: dict[str, Any] = self._defaults | arguments
        caches = [given.pop(name) for name in CACHE_NAMES if name in given]
        ids, embeddings, positions, per_layer = inputs = [given.pop(name, None) for name in _INPUTS]
        mask, use_cache = given.pop("attention_mask", None), given.pop("use_cache")
        # Gemma 4 runs the layers that only read other layers' keys and values on no more than this many tokens.
        kept = given.pop("logits_to_keep", 0) if "logits_to_keep" in self._positional else 0
        kept = kept if isinstance(kept, int) and None in self.executor.shapes else 0
        wants_more = any(given.pop(flag) for flag in _OUTPUT_FLAGS) or not given.pop("return_dict")
        plain = all(is_plain(each, self.executor.device) for each in inputs if each is not None)
        require(plain and not wants_more and not given and len(caches) < 2, "the call is unusual")
        # On a GPU, a pass that nothing continues gains little, and many short rows would each take a cache's room.
        require(caches or is_native(self.executor.device), "the call has no cache")
        batch, count = self._shape(ids, embeddings, per_layer)
        cache = caches[0] if caches else DynamicCache(config=decoder.config) if use_cache else None
        require(cache is None or is_served(cache, self.executor), "the cache is of another kind")
        seen = 0 if cache is None else int(cache.get_seq_length())
        visible = padding_of(mask, decoder.config, batch, seen, count, self.executor.device)
        positions = self._positions(positions, batch, seen, count, mask is None)
        if self._family.scales_late_queries:
            check_position(decoder.config, int(positions.max()))

        if ids is not None:
            embeddings = decoder.embed_tokens(ids)
            if self.executor.decoder.layer_inputs:
                per_layer = _layer_embeddings(decoder, ids, embeddings)
        dtype, embeddings = embeddings.dtype, embeddings.float()
        tables = [self._angles(rotary_module(decoder)(embeddings, positions, *kind)) for kind in self._rotary_kinds]
        rows = [embeddings, *(table.expand(batch, -1, -1) for table in tables)]
        rows += [] if per_layer is None else [per_layer.flatten(2)]

        def run(sequences: list[Sequence], first: int) -> Tensor:
            for row, sequence in enumerate(sequences, first):
                sequence.visible = None if visible is None else visible[row]
            hidden, *more = (each[first : first + len(sequences)].flatten(0, 1) for each in rows)
            operands = hidden, more[: len(tables)], None if per_layer is None else more[-1], kept == 1
            return self.executor.hidden_states(sequences, [count] * len(sequences), *operands)

        if cache is not None:
            hidden = run(linked(cache, self.executor, batch, dtype).sequences, 0)
        else:
            new, most = self.executor.sequence, max(_UNCACHED_TOKENS // count, 1)
            groups = [range(batch)[first : first + most] for first in range(0, batch, most)]
            hidden = torch.cat([run([new(reversible=False) for _ in each], each[0]) for each in groups])
        hidden = hidden.unflatten(0, (batch, -1))[:, -kept:].to(dtype)
        return self._output(last_hidden_state=hidden, **{self._cache_name: cache})

    def _shape(self, ids: Tensor | None, embeddings: Tensor | None, per_layer: Tensor | None) -> tuple[int, ...]:
        inputs = self.executor.decoder.layer_inputs
        shape: tuple[int, ...] = ()
        if ids is not None and embeddings is None and per_layer is None:
            shape = tuple(ids.shape)
        elif ids is None and embeddings is not None and embeddings.dtype in COMPUTE_DTYPES:
            shape = tuple(embeddings.shape[:-1])
            expected = inputs and (*shape, len(self.executor.shapes), inputs.norm.size)
            require(expected == (None if per_layer is None else per_layer.shape), "the layers' inputs are unusual")
        require(len(shape) == 2 and 0 not in shape, "the inputs are unusual")
        return shape

    def _positions(self, given: Tensor | None, batch: int, seen: int, count: int, unmasked: bool) -> Tensor:
        """As the rotary module takes them."""
        axes = self._family.rotary_axes
        positions = torch.arange(seen, seen + count, device=self.executor.device)[None] if given is None else given
        in_text = positions
        if axes and positions.dim() == 3:
            require(len(positions) in (1, axes, axes + 1), "the positions are unusual")
            in_text, positions = positions[0], positions[-axes:]
            unmasked &= given is not None and len(given) > axes
        require(in_text.shape in ((batch, count), (1, count)), "the positions are unusual")
        # Positions that start again mark several sequences in one row, which transformers masks from each other.
        require(given is None or not unmasked or count == 1 or (in_text.diff() == 1).all(), "the row is packed")
        return positions.expand(axes, -1, -1) if axes else positions

    def _angles(self, table: Any) -> Tensor:
        form = self._family.angles
        halves = (table.real, table.imag) if form == "complex" else table
        require(halves[0].dim() == 3, "the rotary module leaves its axes to the layers")
        columns = {"halves": slice(halves[0].shape[-1] // 2), "adjacent": slice(None, None, 2)}.get(form, slice(None))
        return torch.cat([half[..., columns] for half in halves], -1)


def _layer_embeddings(decoder: Any, ids: Tensor, embeddings: Tensor) -> Tensor:
    takes_both = len(inspect.signature(decoder.get_per_layer_inputs).parameters) > 1
    return decoder.get_per_layer_inputs(ids, embeddings) if takes_both else decoder.get_per_layer_inputs(ids)
