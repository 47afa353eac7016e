"""Writes a model or a state dict: picks the container, and what is saved along."""

import copy
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT
from packweight.checkpoints.folder.writing import FolderWriter
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.models.parameters import state_without_copies
from packweight.tensor import PackedTensor


def save(
    model_or_state: nn.Module | Mapping[str, Tensor],
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    extended: bool = False,
) -> None:
    """Writes a `.gguf` file, or a folder in the layout of the weights' own ecosystem. A failure changes nothing.

    `tokenizer` is saved along; by default it is the one that the model was loaded with, unless the folder has one.
    `extended` keeps packed the HIGGS layers that transformers cannot load, in a form that only packweight reads;
    otherwise they are stored dense, with a warning. A mix of HIGGS widths is always extended.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(model_or_state, nn.Module | Mapping):
        raise PackweightError(
            f"`save` takes a module or a state dict and then a path, not a {type(model_or_state).__name__} "
            f"and a {type(path).__name__}"
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise PackweightError(f"tokenizer= takes what pw.load_tokenizer returns, not a {type(tokenizer).__name__}")
    path = Path(path).expanduser()
    source: Any = getattr(model_or_state, "_orig_mod", model_or_state)  # what torch.compile wraps
    if getattr(source, "peft_config", None) and any(".base_layer." in name for name in source.state_dict()):
        raise PackweightError(
            "this model has adapters; save them alone with its `save_pretrained`, or `merge_and_unload()` them first"
        )
    _refuse_shares(source.state_dict() if isinstance(source, nn.Module) else source)
    if path.suffix.lower() == ".gguf":
        from packweight.models.gguf.export import save_gguf

        save_gguf(source, path, tokenizer)
        return
    state = dict(source.state_dict(keep_vars=True) if isinstance(source, nn.Module) else source)
    formats = {tensor.format for tensor in state.values() if isinstance(tensor, PackedTensor)}
    if not extended and sum(format.startswith("higgs") for format in formats) > 1:
        warnings.warn(
            f"no other runtime can express a mix of HIGGS widths, so only packweight reads {path}", stacklevel=2
        )
        extended = True
    if hasattr(source, "all_tied_weights_keys") and hasattr(source.config, "model_type"):
        state = state_without_copies(source)
        writer = _model_writer(source, state, path, extended)
        tokenizer = _source_tokenizer(source, path) if tokenizer is None else tokenizer
    else:
        config = json.loads(source.to_json_string()) if hasattr(source, "to_json_string") else None  # diffusers'
        writer = FolderWriter(path, config, extended)
        writer.biased = {name.removesuffix(".bias") for name in map(str, state) if name.endswith(".bias")}
    with writer:
        for name, tensor in state.items():
            writer.add(name, tensor)
        if tokenizer is not None:
            tokenizer.save_pretrained(writer.folder)


def _refuse_shares(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        is_cut = isinstance(tensor, PackedTensor) and any(part.layout.spare_columns for part in tensor.parts)
        if is_cut or hasattr(tensor, "device_mesh"):
            raise PackweightError(
                f"cannot save {name!r}, which is one rank's share of a weight; save the model before it is split"
            )


def _model_writer(model: Any, state: dict[str, Tensor], path: Path, extended: bool) -> Any:
    """Also readies `state` for it: what loading widened gets its stored dtype back."""
    from packweight.models.folder.writing import ModelWriter

    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    formats = [part.layout.format for t in state.values() if isinstance(t, PackedTensor) for part in t.parts]
    format = next((format for format in formats if format not in FLOAT_TYPES), None)
    stored = next((FLOAT_TYPES[format] for format in formats if format in FLOAT_TYPES), None)
    if stored and SCHEME_OF_FORMAT.get(format or "") != "bnb":  # see ModelWriter.add
        state.update({name: _narrowed(tensor, stored) for name, tensor in state.items()})
    return ModelWriter(path, config, format, model.generation_config if model.can_generate() else None, extended)


def _source_tokenizer(model: Any, path: Path) -> Any:
    from packweight.models.folder.tokenizer import has_tokenizer
    from packweight.models.tokenizer import load_tokenizer

    if not model.name_or_path or has_tokenizer(path):
        return None
    try:
        return load_tokenizer(model.name_or_path, local_files_only=True)
    except PackweightError:  # a model need not have one, and its source may be gone
        return None


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype` if that changes no value."""
    if isinstance(tensor, PackedTensor) or tensor.dtype != torch.float32 or tensor.is_meta:
        return tensor
    narrow = tensor.detach().to(dtype)
    return narrow if torch.equal(narrow.float(), tensor) else tensor
