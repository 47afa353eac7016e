"""transformers' dynamic cache, while the engine's sequences hold its contents.

The layers change their class, and lose their tensors. Whatever touches those gives all layers their contents and their
stock classes back, so the ordinary modules and the user's own code need to know nothing about it.
"""

import weakref
from abc import ABC
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from packweight.engine.decoder import LatentAttention, Mamba2
from packweight.engine.executor import Executor
from packweight.engine.state import CacheShape, KeyValues, Recurrence
from packweight.errors import PackweightError

_SETTINGS = ("sliding_window", "record_past", "number_of_states")


class _Linked(ABC):
    _layer_type = None  # not the default for any kind of layer
    _link: "Link"
    _contents: dict[str, Any]  # the attributes of the stock layer, emptied

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_contents", ()):
            raise AttributeError(name)
        self._link.release()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.release()
        setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._link.release()
        return self.__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For pickles that name these classes, and hold a stock layer's contents."""
        object.__setattr__(self, "__class__", _STOCK_CLASSES[type(self)])
        vars(self).update({name: value for name, value in state.items() if name not in ("_cache", "_dtype")})

    def get_seq_length(self) -> int:
        if self._link.asked:  # of some layers only
            self._link.release()
            return self.get_seq_length()
        return self._link.length()

    def crop(self, tokens_to_remove: int) -> None:
        self._link.ask(self, "crop", tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._link.ask(self, "reorder_cache", beam_idx)


class HalfLayer(_Linked, DynamicLayer):
    pass


class HalfSlidingLayer(_Linked, DynamicSlidingWindowLayer):
    @property
    def cumulative_length(self) -> int:
        return self.get_seq_length()


class RecurrentLayer(_Linked, LinearAttentionLayer):
    pass


_STOCK_CLASSES: dict[type, Any] = {
    HalfLayer: DynamicLayer,
    HalfSlidingLayer: DynamicSlidingWindowLayer,
    RecurrentLayer: LinearAttentionLayer,
}
_LINKED_CLASSES = {stock: linked for linked, stock in _STOCK_CLASSES.items()}


class Link:
    """Moves the contents of a cache's layers into sequences, one for each row of the batch."""

    def __init__(self, layers: dict[int, Any], executor: Executor, batch: int, dtype: torch.dtype) -> None:
        mixers = {index: executor.decoder.layers[index].mixer for index in layers}
        self.shapes, self._device, self._dtype = executor.shapes, executor.device, dtype
        # Latent attention's keys and values are one row here, and Mamba's matrices are transposed.
        self._latents = {at: mixer.latent_size for at, mixer in mixers.items() if isinstance(mixer, LatentAttention)}
        self._transposed = {at for at, mixer in mixers.items() if isinstance(mixer, Mamba2)}
        self._layers = {index: weakref.ref(layer) for index, layer in layers.items()}  # no cycle
        self.asked: list[tuple[weakref.ref[Any], str, Any]] = []
        sliding = {index: layer for index, layer in layers.items() if type(layer) is DynamicSlidingWindowLayer}
        reaches = {index: layer.sliding_window - 1 for index, layer in sliding.items()}
        self.sequences = [executor.sequence(reaches) for _ in range(batch)]
        length = _length(layers)
        for row, sequence in enumerate(self.sequences):
            sequence.keeps_all = any(getattr(layer, "record_past", False) for layer in sliding.values())
            if length:
                sequence.hold({at: self._read(at, layer, batch, row, length) for at, layer in layers.items()}, length)
        for layer in layers.values():
            stock = type(layer)
            settings = {name: value for name, value in vars(layer).items() if name in _SETTINGS}
            contents = vars(stock(**{name: value for name, value in settings.items() if name != "record_past"}))
            for name in contents.keys() - settings.keys():
                del vars(layer)[name]
            vars(layer).update(_link=self, _contents=contents | settings)
            layer.__class__ = _LINKED_CLASSES[stock]

    def _read(self, index: int, layer: Any, batch: int, row: int, length: int) -> KeyValues | Recurrence:
        shape: Any = self.shapes[index]
        if isinstance(shape, CacheShape):
            keys, values = layer.keys, layer.values
            if index in self._latents:
                keys, values = torch.cat([keys, values], -1), values[..., :0]
            rows = keys.shape[-2]
            self._check_fit(keys, batch, shape.heads, rows, shape.key_size)
            self._check_fit(values, batch, shape.heads, rows, shape.value_size)
            return KeyValues.of(keys[row].detach(), values[row].detach(), length - rows)
        history = layer.conv_states[0]
        matrices = layer.recurrent_states[0] if shape.heads else history.new_empty(batch, 0, 0, 0)
        matrices = matrices.mT if index in self._transposed else matrices
        self._check_fit(history, batch, shape.channels, shape.taps)
        self._check_fit(matrices, batch, *shape[2:])
        return Recurrence.of(history[row, :, 1:].T.detach(), matrices[row].detach())

    def _check_fit(self, contents: Tensor, *shape: int) -> None:
        if contents.shape != shape or contents.device != self._device:
            raise PackweightError("the cache does not fit this model, its device or this batch")

    def length(self) -> int:
        return self.sequences[0].length

    def holds(self, layers: dict[int, Any]) -> bool:
        return not self.asked and layers == {index: layer() for index, layer in self._layers.items()}

    def ask(self, layer: Any, method: str, argument: Any) -> None:
        """A cache asks the same of each layer in turn. When the last has been asked, the sequences do it."""
        self.asked.append((weakref.ref(layer), method, argument))
        if len(self.asked) < len(self._layers):
            return
        same = all(asked[1] == method and asked[2] is argument for asked in self.asked)
        do: Callable[[Any], bool] = self._crop if method == "crop" else self._reorder
        if same and {asked[0] for asked in self.asked} == set(self._layers.values()) and do(argument):
            self.asked = []
        else:
            self.release()

    def _crop(self, tokens_to_remove: int) -> bool:
        wanted = max(self.sequences[0].length + int(tokens_to_remove), 0)
        possible = tokens_to_remove <= 0 and self.reachable(wanted) == wanted
        if possible:
            self.roll_back(wanted)
        return bool(possible)

    def _reorder(self, rows: Tensor) -> bool:
        chosen = rows.tolist()
        if rows.dim() != 1 or not chosen or not all(0 <= row < len(self.sequences) for row in chosen):
            return False
        old = self.sequences
        self.sequences = [old[row].fork() if row in chosen[:at] else old[row] for at, row in enumerate(chosen)]
        return True

    def reachable(self, wanted: int) -> int:
        """The greatest length, up to `wanted`, that all sequences can go back to."""
        found = min(sequence.reachable(wanted) for sequence in self.sequences)
        return found if found == wanted else self.reachable(found)

    def roll_back(self, length: int) -> None:
        for sequence in self.sequences:
            sequence.roll_back(length)

    @torch.inference_mode(False)
    def release(self) -> None:
        asked, self.asked = self.asked, []
        for index, reference in self._layers.items():
            if (layer := reference()) is not None:
                object.__setattr__(layer, "__class__", _STOCK_CLASSES[type(layer)])
                del layer._link
                vars(layer).update(vars(layer).pop("_contents"))
                if self.length():
                    self._write(index, layer)
        for reference, method, argument in asked:
            getattr(reference(), method)(argument)

    def _write(self, index: int, layer: Any) -> None:
        shape: Any = self.shapes[index]
        states: list[Any] = [sequence.states[index] for sequence in self.sequences]
        length = self.length()
        if isinstance(shape, CacheShape):
            start = max(sequence.oldest(index) for sequence in self.sequences)
            keys, values = (
                torch.stack(rows) for rows in zip(*(each.read(start, length) for each in states), strict=True)
            )
            if index in self._latents:
                keys, values = keys.tensor_split([self._latents[index]], -1)
            layer.update(keys.to(self._dtype), values.to(self._dtype))
            if layer.is_sliding:
                layer.cumulative_length = length
            return
        layer.update_conv_state(pad(torch.stack([state.history.T for state in states]), (1, 0)).to(self._dtype))
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)
        if shape.heads:
            matrices = torch.stack([state.matrices(shape.value_size) for state in states])
            layer.update_recurrent_state((matrices.mT if index in self._transposed else matrices).contiguous())


def _length(layers: dict[int, Any]) -> int:
    lengths = {int(layer.get_seq_length()) for layer in layers.values() if isinstance(layer, DynamicLayer)}
    started = {layer.has_previous_state[0] for layer in layers.values() if isinstance(layer, LinearAttentionLayer)}
    if len(lengths) != 1 or started - {bool(max(lengths))}:
        raise PackweightError("the cache's layers hold different numbers of tokens")
    return lengths.pop()


def link_of(cache: Any) -> Link | None:
    """The link, if the engine holds the contents of this cache."""
    layers = {index: layer for index, layer in enumerate(getattr(cache, "layers", ())) if isinstance(layer, _Linked)}
    link = next(iter(layers.values()))._link if layers else None
    return link if link and link.holds(layers) else None


def is_served(cache: Any, executor: Executor) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    shapes = {index: shape for index, shape in enumerate(executor.shapes) if shape}
    kinds = {isinstance(shape, CacheShape) for shape in shapes.values()}
    if not cache.layers:
        return kinds == {True} and cache.layer_class_to_replicate is DynamicLayer
    if True not in kinds or len(cache.layers) <= max(shapes):  # only a KV cache is sure to know its length
        return False
    return all(_fits(cache.layers[index], isinstance(shape, CacheShape)) for index, shape in shapes.items())


def _fits(layer: Any, holds_keys: bool) -> bool:
    stock = _STOCK_CLASSES.get(type(layer), type(layer))
    if holds_keys:
        return stock is DynamicLayer or (stock is DynamicSlidingWindowLayer and layer.sliding_window > 1)
    return stock is LinearAttentionLayer and not getattr(layer, "record_past", False)


def linked(cache: Any, executor: Executor, batch: int, dtype: torch.dtype) -> Link:
    """The link of a cache that `is_served`, which is made if there is none."""
    link = link_of(cache)
    if link and executor.fits(link.sequences[0]) and len(link.sequences) == batch:
        return link
    indices = [index for index, shape in enumerate(executor.shapes) if shape]
    if not cache.layers:
        cache.layers.extend(DynamicLayer() for _ in range(max(indices) + 1))
    for layer in cache.layers:
        if isinstance(layer, _Linked):
            layer._link.release()
    return Link({index: cache.layers[index] for index in indices}, executor, batch, dtype)
