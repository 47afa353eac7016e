"""One forward pass through the C++ stack, with the stock embedding and rotary modules around it."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from packweight.kernels import COMPUTE_DTYPES
from packweight.kernels.decoder_stack import Cache
from packweight.models.fused.cache import half_layers, is_served, new_buffer
from packweight.models.fused.describe import describe, rotary_kinds
from packweight.models.fused.families import FAMILIES

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Step:
    """Holds for as long as the decoder's layers and config are unchanged. Making one may raise UnsupportedError."""

    def __init__(self, decoder: Any) -> None:
        config, self._stack = decoder.config, describe(decoder)
        self._positional = tuple(inspect.signature(type(decoder).forward).parameters)[1:-1]
        self._cache_name = "cache" if "cache" in self._positional else "past_key_values"
        self._defaults = {name: getattr(config, name, False) for name in (*_OUTPUT_FLAGS, "use_cache", "return_dict")}
        self._rotary_kinds, self._rotary_repeats = rotary_kinds(config), FAMILIES[config.model_type].rotary_repeats
        has_experts = any(layer.experts for layer in self._stack.layers)
        self._output = MoeModelOutputWithPast if has_experts else BaseModelOutputWithPast

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the stock method would return, or None, with nothing changed, for a call that is its to serve."""
        arguments = dict(zip(self._positional, args, strict=False), **kwargs)
        given: dict[str, Any] = self._defaults | {name: value for name, value in arguments.items() if value is not None}
        caches = [given.pop(name) for name in _CACHE_NAMES if name in given]
        ids, embeddings, mask, positions = inputs = [given.pop(name, None) for name in _INPUTS]
        wants_more = any(given.pop(flag) for flag in _OUTPUT_FLAGS) or not given.pop("return_dict")
        use_cache = given.pop("use_cache")
        plain = all(type(each) is Tensor and each.is_cpu for each in inputs if each is not None)
        if wants_more or given or not plain or len(caches) > 1:
            return None
        cache = caches[0] if caches else None
        positions = self._positions(ids, embeddings, mask, positions, cache)
        if positions is None:
            return None
        if cache is None and use_cache:
            cache = DynamicCache(config=decoder.config)
        hidden = self._run(decoder, ids, embeddings, mask, positions, cache)
        return self._output(last_hidden_state=hidden, **{self._cache_name: cache})

    def _positions(
        self, ids: Tensor | None, embeddings: Tensor | None, mask: Tensor | None, given: Tensor | None, cache: Any
    ) -> Tensor | None:
        """None for inputs that the stock method has to serve, or to refuse."""
        if ids is not None:
            shape = ids.shape if embeddings is None else ()
        else:
            shape = embeddings.shape[:-1] if embeddings is not None and embeddings.dtype in COMPUTE_DTYPES else ()
        if len(shape) != 2 or 0 in shape or (cache is not None and not is_served(cache, len(self._stack.layers))):
            return None
        batch, length = shape
        seen = 0 if cache is None else cache.get_seq_length()
        if mask is not None and mask.shape != (batch, seen + length):
            return None
        if given is None:
            return torch.arange(seen, seen + length, device="cpu")[None]
        if given.shape not in (shape, (1, length)) or (mask is None and length > 1 and _are_packed(given)):
            return None
        return given

    def _run(
        self,
        decoder: Any,
        ids: Tensor | None,
        embeddings: Tensor | None,
        mask: Tensor | None,
        positions: Tensor,
        cache: Any,
    ) -> Tensor:
        hidden = decoder.embed_tokens(ids) if embeddings is None else embeddings
        (batch, length, _), layers = hidden.shape, self._stack.layers
        dtype, hidden = hidden.dtype, hidden.float()
        if "embedding_multiplier" in vars(decoder):
            hidden = hidden * decoder.embedding_multiplier
        rotaries = [decoder.rotary_emb(hidden, positions, *kind) for kind in self._rotary_kinds]
        if self._rotary_repeats:
            rotaries = [tuple(table[..., : table.shape[-1] // 2] for table in pair) for pair in rotaries]
        if cache is None:  # the layers take turns with one buffer
            buffers = [Cache(new_buffer(layers[0], batch, length), 0)] * len(layers)
            return self._stack.run(hidden, buffers, rotaries, mask).to(dtype)
        halves = half_layers(cache, len(layers))
        buffers = [half.reserve(layer, batch, length, dtype) for half, layer in zip(halves, layers, strict=True)]
        hidden = self._stack.run(hidden, buffers, rotaries, mask)
        for half, buffer in zip(halves, buffers, strict=True):
            half.advance(buffer, length)
        return hidden.to(dtype)


def _are_packed(positions: Tensor) -> bool:
    """Positions that start again mark several sequences in one row, which transformers masks from each other."""
    return bool((positions.diff() != 1).any())
