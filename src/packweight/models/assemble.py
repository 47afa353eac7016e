"""A stock transformers model around given tensors. No weight is ever initialised, or held twice for long."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packweight import upstream
from packweight.errors import PackweightError
from packweight.kernels.memory import return_freed_memory
from packweight.models.computed import computed_tensors
from packweight.models.configs import explain_failure, model_class
from packweight.models.equip import equip
from packweight.models.experts import has_transposed_stacks, takes_every_token
from packweight.models.parameters import pack_floats
from packweight.models.placement import Device, resolve_device, resolve_dtype
from packweight.models.placer import (
    Place,
    assign,
    find_places,
    is_multiplied,
    misfit,
    reshaped,
    stays_float32,
    tied_names,
    value_for,
)
from packweight.tensor import PackedTensor

State = dict[str, Tensor] | Iterable[tuple[str, Tensor]]

_NAMES_SHOWN = 8
_BYTES_BETWEEN_TRIMS = 64 << 20


class MisfitError(PackweightError):
    """The tensors or the config make no model. The message does not name their file."""


def build_model(
    config: Any,
    state: State,
    dtype: torch.dtype | str | None,
    device: Device,
    split: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Any:
    """The model in eval mode. `state` has its parameter names, and is consumed. `options` go to transformers.

    For tensor parallelism, `split` makes the Splitter of the empty model.
    """
    device = resolve_device(device)
    dtype = resolve_dtype(dtype, device)
    model = build_skeleton(config, dtype, **options)
    places = find_places(model)
    splitter = split(model) if split else None
    values: dict[str, Tensor] = {}
    unexpected, untrimmed = [], 0
    for name, tensor in _drain(state) if isinstance(state, dict) else state:
        if place := places.get(name):
            widened = place.tensor.is_floating_point() and stays_float32(model, name, dtype)
            kept_as = torch.float32 if widened else place.tensor.dtype
            tensor = _fitted(model, name, place, tensor, kept_as)
            values[name] = value_for(place, splitter.share(name, tensor) if splitter else tensor, kept_as, device)
        elif not is_disposable(model, name):
            unexpected.append(name)
        untrimmed += tensor.nbytes
        del tensor
        if untrimmed > _BYTES_BETWEEN_TRIMS:
            untrimmed = 0
            return_freed_memory()
    _tie(model, places, values)
    if (missing := [name for name in places if name not in values]) or unexpected:
        raise MisfitError(
            f"the tensors do not make a {type(model).__name__}. Missing: {some_of(missing)}. "
            f"Unexpected: {some_of(unexpected)}. Check that the files are complete and the config is theirs"
        )
    # Only now have the config's sizes been checked against real tensors.
    buffers = unstored_buffers(model, places)
    assign(model, values | {name: buffer.to(device) for name, buffer in buffers.items()})
    equip(model)
    if splitter:
        splitter.finish()
    return_freed_memory()
    return model.eval()


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """The model on the meta device."""
    try:
        # A BERT that was stored without its pooler must not get an untrained one.
        if not getattr(config, "has_pooler", True) and model_class(config).__name__ == "BertModel":
            options["add_pooling_layer"] = False
        with torch.device("meta"):
            model = upstream.from_config(model_class(config), config, dtype=dtype, **options)
        # T5's encoder and decoder share their embedding even where the head is distinct: its config always ties.
        shared = {
            copy: source for copy, source in _embeddings(model).items() if copy not in model.all_tied_weights_keys
        }
        if shared and type(config).from_dict(config.to_dict()).tie_word_embeddings:
            assign(model, {copy: model.get_parameter(source) for copy, source in shared.items()})
            model.all_tied_weights_keys |= shared
    except Exception as error:  # a model's constructor fails in its own way at each bad size or option
        cause = explain_failure(config, error)
        raise MisfitError(f"transformers cannot build this {config.model_type} model: {cause}") from error
    config.architectures = [type(model).__name__]
    return model


def unstored_buffers(skeleton: Any, stored: Collection[str]) -> dict[str, Tensor]:
    """The buffers that no checkpoint holds, on the CPU."""
    names = [name for name, _ in skeleton.named_buffers(remove_duplicate=False) if name not in stored]
    try:
        buffers = computed_tensors(skeleton, names)
    except Exception as error:  # as with the constructor
        raise MisfitError(f"the buffers of this {type(skeleton).__name__} cannot be computed: {error}") from error
    if unset := [name for name in names if name not in buffers]:
        raise MisfitError(
            f"checkpoints do not store the buffers {some_of(unset)} of a {type(skeleton).__name__}, and transformers "
            "leaves them unset or random; upgrade transformers"
        )
    return buffers


def is_disposable(model: Any, name: str) -> bool:
    """Buffers that the model computes for itself, and what its class declares that checkpoints may hold besides."""
    patterns = [r"rotary_emb\.inv_freq$", *upstream.ignored_if_unexpected(model)]
    return any(re.search(pattern, name) for pattern in patterns) or name in dict(model.named_buffers())


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more if names else "none"


def _drain(state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name in list(state):
        yield name, state.pop(name)


def _fitted(model: Any, name: str, place: Place, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = reshaped(tensor, place)
    if problem := misfit(name, tensor, place):
        raise MisfitError(f"{problem}, which the config asks for")
    if isinstance(tensor, PackedTensor):
        return tensor if is_multiplied(place) else tensor.dequantize(torch.float32)
    if tensor.is_floating_point() and tensor.itemsize == 2 and tensor.dtype != dtype and _has_kernels(model, place):
        # Converting would double its size, or round it.
        transposed = isinstance(place.owner, Conv1D) or has_transposed_stacks(place.owner)
        return pack_floats(tensor.mT).mT if transposed else pack_floats(tensor)
    return tensor


def _has_kernels(model: Any, place: Place) -> bool:
    """Whether the module does with its weight only what kernels do. Position tables are often sliced instead."""
    module = place.owner
    if not is_multiplied(place):
        return False
    if isinstance(module, nn.Embedding):
        return module.num_embeddings == getattr(model.config.get_text_config(), "vocab_size", None)
    has_stacks = hasattr(module, "is_transposed") or takes_every_token(module)
    return isinstance(module, nn.Linear | Conv1D) or (place.tensor.dim() == 3 and has_stacks)


def _embeddings(model: Any) -> dict[str, str]:
    """The embeddings of an encoder and a decoder, each with the table that it shares when weights are tied."""
    return {copy: source for copy, source in dict(upstream.tied_weights(model)).items() if "embed_tokens" in copy}


def _tie(model: Any, places: dict[str, Place], values: dict[str, Tensor]) -> None:
    """Gives each tied name that was not stored the very tensor of one that was. Those that were stored stay apart."""
    for group in [*tied_names(model, places), *([source, copy] for copy, source in _embeddings(model).items())]:
        if stored := next((name for name in group if name in values), None):
            values |= {name: values[stored] for name in group if name in places and name not in values}
    ties = model.all_tied_weights_keys
    model.all_tied_weights_keys = {copy: of for copy, of in ties.items() if values.get(copy) is values.get(of)}
