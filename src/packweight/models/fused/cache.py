"""transformers' dynamic cache layers, held in float16 with room to grow while the fused step uses them."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from packweight.kernels.decoder_stack import Cache, Layer

_SPARE_POSITIONS = 256


class HalfLayer(DynamicLayer):
    """While it holds a buffer, it has no `keys` and `values`. Reading either turns it back into a stock layer, so
    beam search and the ordinary modules need to know nothing about it."""

    _layer_type = None  # not the default for any kind of layer
    _cache: Cache | None = None
    _dtype = torch.float32

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values") or self._cache is None:
            raise AttributeError(name)
        buffer, held = self._cache
        keys, values = buffer[:, :, :, held - self._needed(held) : held].to(self._dtype)
        self._cache = None
        self.__dict__.setdefault("keys", keys)
        self.__dict__.setdefault("values", values)
        return vars(self)[name]

    def __getstate__(self) -> dict[str, Any]:
        """Shallow copies would write to one buffer, and a pickle would hold its unused memory."""
        return {"keys": self.keys, "values": self.values, **vars(self), "_cache": None}

    def _buffered(self) -> Cache | None:
        return None if "keys" in vars(self) or "values" in vars(self) else self._cache

    def _needed(self, held: int) -> int:
        """How many of the last positions a later step may look at."""
        return held

    def get_seq_length(self) -> int:
        cache = self._buffered()
        return cache.held if cache else super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        """Chat and assisted generation crop often, and the stock method would widen the whole cache to do it."""
        cache = self._buffered()
        if cache and tokens_to_remove < 0 and not self.is_sliding:
            self._cache = Cache(cache.buffer, max(cache.held + tokens_to_remove, 0))
        else:
            super().crop(tokens_to_remove)

    def reserve(self, layer: Layer, batch: int, length: int, dtype: torch.dtype) -> Cache:
        """The buffer, with room for `length` more positions."""
        cache = self._buffered()
        if cache and cache.held + length <= cache.buffer.shape[3]:
            return cache
        old: torch.Tensor | None
        if cache:
            old = cache.buffer[:, :, :, cache.held - self._needed(cache.held) : cache.held]
        else:
            if not self.is_initialized:
                self.lazy_initialization(*torch.empty(2, 0, dtype=dtype, device="cpu"))
            old = torch.stack([self.keys, self.values]) if self.get_seq_length() else None
        held = 0 if old is None else old.shape[3]
        buffer = new_buffer(
            layer, batch if old is None else old.shape[1], length + held + max(held // 4, _SPARE_POSITIONS)
        )
        if old is not None:
            buffer[:, :, :, :held] = old
        self.__dict__.pop("keys", None)
        self.__dict__.pop("values", None)
        self._cache, self._dtype = Cache(buffer, held), dtype
        return self._cache

    def advance(self, cache: Cache, length: int) -> None:
        self._cache = Cache(cache.buffer, cache.held + length)


class HalfSlidingLayer(HalfLayer, DynamicSlidingWindowLayer):
    def _needed(self, held: int) -> int:
        return held if getattr(self, "record_past", False) else min(held, self.sliding_window - 1)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def advance(self, cache: Cache, length: int) -> None:
        super().advance(cache, length)
        self.cumulative_length += length


_HALF_CLASSES = {DynamicLayer: HalfLayer, DynamicSlidingWindowLayer: HalfSlidingLayer}
_SERVED = {*_HALF_CLASSES, *_HALF_CLASSES.values()}


def new_buffer(layer: Layer, batch: int, capacity: int) -> torch.Tensor:
    return torch.empty(2, batch, layer.kv_heads, capacity, layer.head_size, dtype=torch.float16, device="cpu")


def is_served(cache: Any, layers: int) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    complete = len(cache.layers) == layers or (not cache.layers and cache.layer_class_to_replicate is DynamicLayer)
    return complete and set(map(type, cache.layers)) <= _SERVED


def half_layers(cache: Any, layers: int) -> list[HalfLayer]:
    if not cache.layers:
        cache.layers.extend(HalfLayer() for _ in range(layers))
    for layer in cache.layers:
        if type(layer) in _HALF_CLASSES:
            layer.__class__ = _HALF_CLASSES[type(layer)]
    return cache.layers
