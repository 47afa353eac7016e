"""Quantizes a checkpoint of any kind into a GGUF file, a tensor at a time."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from packweight.architectures import comfy
from packweight.architectures.matrices import EMBEDDING, HEAD, is_matrix
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.gguf.file_types import file_type_keys
from packweight.checkpoints.gguf.importance import read_importance
from packweight.checkpoints.gguf.writing import PLAIN_TYPES, GGUFWriter
from packweight.errors import PackweightError
from packweight.formats.encode import encode
from packweight.formats.matrix import PackedMatrix
from packweight.formats.planar import FLOAT_TYPES
from packweight.quantizer import ranks
from packweight.quantizer.budget import fit_tensors
from packweight.quantizer.planning import Choice
from packweight.quantizer.recipes import layer_count, nearest_recipe, plan_formats
from packweight.quantizer.streaming import (
    Job,
    Tensors,
    blaming,
    dense,
    is_transformers,
    reported,
    stored_tensors,
    warn_of_no_matrix,
)
from packweight.tensor import PackedTensor

if TYPE_CHECKING:
    from packweight.quantizer.calibration.study import Study

_SLAB_VALUES = 1 << 23
_CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "num_experts": "expert_count",
}


@dataclass(frozen=True)
class _Content:
    """A source in the terms of the file to be written."""

    keys: dict[str, Any]
    tensors: Tensors
    # The shape in which a tensor is quantized, or None if it is not.
    matrix_shape: Callable[[str, Sequence[int]], Sequence[int] | None]
    config: Mapping[str, Any]  # what the mixes ask about
    ends: Mapping[str, str] = field(default_factory=dict)  # the names of the embedding and the head
    # The type of a tensor that is not quantized. None leaves it as it is.
    plain_dtype: Callable[[str, Tensor], torch.dtype | None] = lambda name, tensor: None
    # Set for a calibrated model, whose statistics go by its parameters' names.
    model_config: Any = None
    own_name: Callable[[str], str] = lambda name: name

    def packed_shape(self, name: str, tensor: Tensor) -> Sequence[int] | None:
        return self.matrix_shape(name, tensor.shape) if tensor.is_floating_point() and tensor.numel() else None


def write_gguf(job: Job, output: Path, imatrix: Path | None) -> None:
    checkpoint, format = job.checkpoint, nearest_recipe(job.format, job.bits)
    importance = read_importance(imatrix) if imatrix else {}
    content = _of_transformers(checkpoint, own_names=True) if job.study else _content(checkpoint, format)
    budgeted = _budgeted_types(job, content, format)
    keys = {key: value for key, value in content.keys.items() if not key.startswith("quantize.")}
    keys |= file_type_keys(format)
    if imatrix:
        keys |= {"quantize.imatrix.file": imatrix.name, "quantize.imatrix.entries_count": len(importance)}
    planned = []
    with ranks.on_first(GGUFWriter, output, keys) as writer:
        for name, tensor in reported(content.tensors, checkpoint, job.report):
            shape = content.packed_shape(name, tensor)
            shapes = {name: shape} if shape else {}
            plan = plan_formats(format, shapes, content.config, has_importance=bool(imatrix), **content.ends)
            with blaming(checkpoint, name):
                if shape and plan:
                    planned.append(name)
                    own_name = content.own_name(name)
                    target = budgeted.get(own_name, plan[name])
                    if job.study and target not in FLOAT_TYPES and job.study.calibration(own_name) is not None:
                        stored = _calibrated(job.study, content, name, tensor, target)
                    else:
                        stored = ranks.share(tensor, _packed, shape, target, importance.get(name))
                else:
                    stored = _plain(tensor, content.plain_dtype(name, tensor))
            writer.add(name, stored)
        if not planned and format not in FLOAT_TYPES:
            warn_of_no_matrix(checkpoint)
        elif imatrix:
            _check_coverage(imatrix, importance, [name for name in planned if name not in content.ends.values()])


def _budgeted_types(job: Job, content: _Content, recipe: str) -> dict[str, str]:
    """The types that a budget chooses, under `content.own_name`. A study is measured on the way."""
    if job.study:
        from packweight.quantizer.transformers_model import plan_checkpoint

        choices = plan_checkpoint(job, content.model_config)[0].choices
        return {name: choice.format for name, choice in choices.items()} if job.bits else {}
    if job.bits is None:
        return {}

    def matrices() -> Iterator[tuple[str, Tensor]]:
        with warnings.catch_warnings(action="ignore"):  # they have been given once
            again = _content(job.checkpoint, recipe)
        for name, tensor in again.tensors:
            shape = again.packed_shape(name, tensor)
            if shape and name not in again.ends.values() and plan_formats(recipe, {name: shape}, {}):
                yield name, tensor.reshape(shape)

    return {name: choice.format for name, choice in fit_tensors(job, matrices).items()}


def _packed(tensor: Tensor, shape: Sequence[int], format: str, importance: Tensor | None) -> Tensor:
    if isinstance(tensor, PackedTensor) and tensor.format == format and not tensor.transposed:
        return tensor
    columns = shape[-1]
    source = tensor if tensor.shape == shape else dense(tensor).reshape(shape)
    matrices = [source[expert] for expert in range(shape[0])] if len(shape) == 3 else [source]
    if importance is not None and importance.numel() not in (columns, len(matrices) * columns):
        raise PackweightError(
            f"its shape is {list(shape)}, but the importance matrix has {importance.numel()} values for it, "
            "and so belongs to another model"
        )
    weights = None if importance is None else importance.reshape(-1, columns).expand(len(matrices), -1)
    # Only a slab of rows is ever dense, however large the tensor.
    pieces = [
        encode(dense(slab), format, importance=None if weights is None else weights[expert])
        for expert, matrix in enumerate(matrices)
        for slab in matrix.split(max(1, _SLAB_VALUES // columns))
    ]
    rows = torch.cat([piece.rows for piece in pieces]).view(*shape[:-1], -1)
    return PackedTensor([PackedMatrix(pieces[0].layout, rows)], tensor.shape)


def _calibrated(study: "Study", content: _Content, name: str, tensor: Tensor, format: str) -> Tensor:
    from packweight.models.gguf.weights import column_order

    own_name = content.own_name(name)
    order = None if own_name == name else column_order(content.model_config, own_name, tensor.shape[-1])
    return study.pack(own_name, dense(tensor), Choice(format, {}), name, order)


def _plain(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if tensor.is_floating_point():
        return dense(tensor, dtype)
    return tensor if tensor.dtype in PLAIN_TYPES else tensor.long()


def _check_coverage(imatrix: Path, importance: Mapping[str, Tensor], names: list[str]) -> None:
    missing = [name for name in names if name not in importance]
    if len(missing) == len(names):
        raise PackweightError(
            f"{imatrix} names no weight of this model; give an importance matrix that was made for it"
        )
    if missing:
        warnings.warn(
            f"{imatrix} lacks {len(missing)} of {len(names)} weights, such as {missing[0]}; they get no importance",
            stacklevel=2,
        )


def _content(checkpoint: Checkpoint, format: str) -> _Content:
    keys, names = checkpoint.keys_to_save() if isinstance(checkpoint, GGUFCheckpoint) else {}, checkpoint.tensors
    if isinstance(checkpoint, GGUFCheckpoint) and EMBEDDING in names:
        return _of_llama_cpp(keys, stored_tensors(checkpoint), checkpoint.metadata, tied=HEAD not in names)
    return _of_transformers(checkpoint) if is_transformers(checkpoint) else _of_diffusion(checkpoint, format, keys)


def _of_llama_cpp(keys: dict[str, Any], tensors: Tensors, values: Mapping[str, Any], tied: bool) -> _Content:
    architecture = values.get("general.architecture")
    config = {attribute: values.get(f"{architecture}.{key}") for attribute, key in _CONFIG_KEYS.items()}
    ends = {"head": EMBEDDING} if tied else {"embedding": EMBEDDING, "head": HEAD}
    return _Content(keys, tensors, lambda name, shape: shape if is_matrix(name, shape) else None, config, ends)


def _of_transformers(checkpoint: Checkpoint, own_names: bool = False) -> _Content:
    from packweight.models.assemble import build_skeleton
    from packweight.models.gguf.config import entry_for
    from packweight.models.gguf.export_model import export_model
    from packweight.models.gguf.export_tokenizer import tokenizer_keys
    from packweight.models.gguf.generation import with_generation_config
    from packweight.models.tokenizer import find_tokenizer
    from packweight.quantizer.sources import checked_model
    from packweight.quantizer.weights import find_weights

    model = checked_model(checkpoint)
    config = model.config
    # llama.cpp's form of a weight may move its columns, which packed ones cannot follow.
    unpacked = ((name, w.dequantize(torch.float32) if isinstance(w, PackedTensor) else w) for name, w in model.tensors)
    export = export_model(config, unpacked)
    keys = export.keys | {"general.name": _model_name(checkpoint.path)}
    keys |= tokenizer_keys(config, find_tokenizer(checkpoint.path))
    keys = with_generation_config(keys, model.generation_config(), config)
    if export.converted:
        content = _of_llama_cpp(keys, export.tensors, keys, tied=config.tie_word_embeddings)
        entry = entry_for(config)
        return (
            replace(content, model_config=config, own_name=lambda name: entry.model_name(name) or name)
            if own_names
            else content
        )
    skeleton = build_skeleton(config)
    kinds = {
        slot.name: weight.kind
        for weight in find_weights(skeleton).values()
        for slot in weight.slots
        if not weight.transposed and weight.kind != "convolution" and slot.name not in skeleton.all_tied_weights_keys
    }
    ends = {kind: name for name, kind in kinds.items() if kind in ("embedding", "head")}
    facts = config.get_text_config().to_dict()
    facts["num_hidden_layers"] = layer_count(kinds, facts)
    return _Content(
        keys, export.tensors, lambda name, shape: shape if name in kinds else None, facts, ends, model_config=config
    )


def _of_diffusion(checkpoint: Checkpoint, format: str, keys: dict[str, Any]) -> _Content:
    names = comfy.stored_names(checkpoint.tensors)
    family = comfy.family(names.values())
    if left_out := len(checkpoint.tensors) - len(names):
        warnings.warn(f"{left_out} tensors outside {comfy.PREFIX}* are left out, as ComfyUI expects", stacklevel=2)

    def plain_dtype(name: str, tensor: Tensor) -> torch.dtype | None:
        if comfy.needs_float32(name, tensor.shape):
            return None if tensor.dtype == torch.float16 and tensor.dim() <= 4 else torch.float32
        return FLOAT_TYPES.get(format, torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float16)

    def matrix_shape(name: str, shape: Sequence[int]) -> Sequence[int] | None:
        return None if format in FLOAT_TYPES else comfy.matrix_shape(family, name, shape)

    config = {"num_hidden_layers": layer_count(names.values(), {})}
    keys = comfy.keys(family) | keys
    return _Content(keys, stored_tensors(checkpoint, names), matrix_shape, config, plain_dtype=plain_dtype)


def _model_name(path: Path) -> str:
    """In the Hub's cache, a model lies in models--OWNER--NAME/snapshots/COMMIT."""
    path = path.absolute()
    return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
