"""A transformers model in the terms of a GGUF file: llama.cpp's keys, names and storage of small tensors."""

import copy
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.matrices import is_matrix
from packweight.architectures.record import Values, layer_number
from packweight.architectures.table import ARCHITECTURES
from packweight.checkpoints.gguf.file_types import commonest_type, file_type_keys
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.models.gguf.config import entry_for, export_metadata
from packweight.models.gguf.export_tokenizer import tokenizer_keys
from packweight.models.gguf.generation import with_generation_config
from packweight.models.gguf.weights import export_tensors
from packweight.models.parameters import state_without_copies
from packweight.models.pretrained import StoredModel, open_model
from packweight.models.tokenizer import find_tokenizer
from packweight.tensor import PackedTensor

Tensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Export:
    keys: Values
    tensors: Iterator[tuple[str, Tensor]]
    converted: bool  # False: the model's own names and config, which only packweight reads


def export_model(config: Any, tensors: Tensors) -> Export:
    """`tensors` has the model's parameter names."""
    if not _is_listed(config):
        warnings.warn(
            f"llama.cpp's form of a {(config.architectures or [config.model_type])[0]} is not known, so the file keeps "
            "the model's own names and config, and only packweight reads it",
            stacklevel=2,
        )
        return Export(
            {"general.architecture": config.model_type, "config": config.to_json_string()}, iter(tensors), False
        )
    keys, extras = export_metadata(config)

    def converted() -> Iterator[tuple[str, Tensor]]:
        yield from extras.items()
        for name, tensor in export_tensors(config, tensors):
            yield name, tensor if is_matrix(name, tensor.shape) else _as_float32(tensor)

    return Export(keys | {"general.type": "model"}, converted(), True)


def save_model(model: Any, path: str | os.PathLike[str], tokenizer: Any) -> None:
    config, state = copy.deepcopy(model.config), state_without_copies(model)
    config.architectures = [type(model).__name__]
    if "lm_head.weight" in state:
        config.tie_word_embeddings = False
    loaded = getattr(model, "gguf_keys", {})
    source = _reopen(model) if loaded else None
    try:
        export = export_model(config, state.items())
        keys, tensors = export.keys, _with_original_precision(export, state, source) if source else export.tensors
        if loaded:
            architecture, original = getattr(model, "_gguf_origin", (None, config))
            if source:  # its config also shows what `config=` changed
                architecture, original = source.checkpoint.metadata.get("general.architecture"), source.config
            keys = loaded | _changed_keys(export, architecture, original)
            if "config" in loaded and _settings(config) != _settings(original):
                keys["config"] = config.to_json_string()
        if tokenizer is not None or not loaded:
            keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
            keys |= tokenizer_keys(config, find_tokenizer(model.name_or_path) if tokenizer is None else tokenizer)
            keys = with_generation_config(keys, model.generation_config if model.can_generate() else None, config)
    except PackweightError as error:
        raise PackweightError(f"cannot write {path}: {error}") from error
    with GGUFWriter(path, keys) as writer:
        for name, tensor in tensors:
            writer.add(name, tensor)
        written = commonest_type(writer.entries.values())
        if not loaded or (source and written not in {info.format for info in source.checkpoint.tensors.values()}):
            writer.metadata |= file_type_keys(written)


def _is_listed(config: Any) -> bool:
    entries = [entry for entry in ARCHITECTURES if entry.model_type == config.model_type]
    return any(not entry.model_class or config.architectures == [entry.model_class] for entry in entries)


def _as_float32(tensor: Tensor) -> Tensor:
    if isinstance(tensor, PackedTensor):
        return tensor.dequantize(torch.float32) if tensor.format in FLOAT_BLOCKS else tensor
    return tensor.float() if tensor.is_floating_point() else tensor


def _reopen(model: Any) -> StoredModel | None:
    """The file that the model was read from, if it is still there."""
    try:
        source = open_model(Path(model.name_or_path))
    except PackweightError:
        return None
    keys_to_save = getattr(source.checkpoint, "keys_to_save", dict)
    return source if keys_to_save() == model.gguf_keys else None


def _changed_keys(export: Export, architecture: Any, original: Any) -> Values:
    """The keys of the settings that differ from those of the `original` config."""
    before = export_metadata(original)[0] if export.converted else export.keys
    changed = {key: value for key, value in export.keys.items() if value != before.get(key) and key != "general.type"}
    # Several architectures are read as one model type, and the file keeps its own.
    ours = export.keys["general.architecture"]
    return {key.replace(f"{ours}.", f"{architecture}.", 1): value for key, value in changed.items()}


def _settings(config: Any) -> Values:
    """Less those that loading itself sets."""

    def own(values: Values) -> Values:
        return {key: value for key, value in values.items() if key not in ("architectures", "dtype")}

    return json.loads(config.to_json_string(), object_hook=own)


def _with_original_precision(
    export: Export, state: dict[str, Tensor], source: StoredModel
) -> Iterator[tuple[str, Tensor]]:
    """Loading casts dense tensors, and rounds those that it shifts. The untouched ones get the file's bytes back."""
    checkpoint, config = source.checkpoint, source.config
    untouched, unused = set(), set()
    for name, stored in source.tensors:
        current = state.get(name)
        if current is None and export.converted:
            unused |= set(entry_for(config).file_names(name) or ())
        if current is not None and not isinstance(current, PackedTensor) and current.numel() == stored.numel():
            stored = stored.dequantize() if isinstance(stored, PackedTensor) else stored
            if torch.equal(stored.to(current).reshape(current.shape), current):
                untouched |= set(entry_for(config).file_names(name) or () if export.converted else [name])
    for name, tensor in export.tensors:
        derived = name.startswith("rope_") and name in checkpoint.tensors and _close(tensor, checkpoint.read(name))
        yield name, checkpoint.read(name) if name in checkpoint.tensors and (derived or name in untouched) else tensor
    # Layers for speculative decoding, and the projections of layers that share their keys, are no part of the model.
    for name in checkpoint.tensors:
        if name.startswith("blk.") and (name in unused or (layer_number(name) or 0) >= config.num_hidden_layers):
            yield name, checkpoint.read(name)


def _close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other.float(), rtol=1e-5)
