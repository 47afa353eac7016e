"""Writes a model's weights and configs to a folder that its own library opens again. All other files there stay."""

import json
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from packweight import upstream
from packweight.checkpoints.folder.companions import companions_in
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, SCHEMES, lacks_writer
from packweight.checkpoints.folder.writing import FolderWriter, Storage
from packweight.formats.planar import FLOAT_TYPES
from packweight.formats.registry import FORMATS
from packweight.models.saving import (
    guarding_source,
    is_transformers_model,
    packed_formats,
    quantized_layouts,
    saved_state,
    write_model,
)
from packweight.tensor import PackedTensor


def save_pretrained(
    model: Any, path: str | os.PathLike[str], given: Mapping[str, Tensor] | None, shard_bytes: int, overwrite: bool
) -> None:
    state, output = saved_state(model, given), FolderOutput(path, overwrite=True)
    is_stock = is_transformers_model(model) and type(model).__module__.startswith("transformers.")
    formats = [format for format in packed_formats(state) if format not in FLOAT_TYPES]
    storage = Storage(
        extended=sum(FORMATS[format].mixes_are_ours for format in formats) > 1,
        own_layout=bool(formats) and not _has_ecosystem(model, state, formats, is_stock),
        reopens=True,
        shard_bytes=shard_bytes,
    )
    with guarding_source(output, model, overwrite):
        output.kept |= set(companions_in(output.target))
        if is_stock:
            write_model(output, model, state, storage)
        else:
            _write_as_named(output, model, state, storage)


def _has_ecosystem(model: Any, state: dict[str, Tensor], formats: list[str], is_stock: bool) -> bool:
    """Whether one other program's layout holds all these weights."""
    name, *others = {SCHEME_OF_FORMAT.get(format) for format in formats}
    weights = (tensor for tensor in state.values() if isinstance(tensor, PackedTensor))
    if name is None or others or any(weight.dim() > 3 and weight.format not in FLOAT_TYPES for weight in weights):
        return False
    if lacks_writer(quantized_layouts(state)):
        return False
    if not is_stock:
        return SCHEMES[name].runs_in_diffusers and not is_transformers_model(model)
    return len(formats) == 1 or not SCHEMES[name].has_one_format


def _write_as_named(output: FolderOutput, model: Any, state: dict[str, Tensor], storage: Storage) -> None:
    """A diffusers model, or one of a class that transformers does not have."""
    if not is_transformers_model(model):
        config = json.loads(model.to_json_string())
    else:
        from transformers.dynamic_module_utils import custom_object_save

        if upstream.auto_class(model):
            custom_object_save(model, output.draft, config=model.config)
        model.config.save_pretrained(output.draft)
        if model.can_generate():
            model.generation_config.save_pretrained(output.draft)
        config = json.loads((output.draft / "config.json").read_bytes())
        config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    FolderWriter(output, state, config, storage).write(state)
