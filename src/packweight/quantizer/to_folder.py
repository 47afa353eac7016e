"""Quantizes or dequantizes a checkpoint of any kind into a folder, a tensor at a time."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder.writing import FolderWriter
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.errors import PackweightError
from packweight.models.gguf import comfy
from packweight.quantizer.streaming import (
    FLOAT_DTYPES,
    Report,
    blaming,
    dense,
    reported,
    stored_tensors,
    warn_of_no_matrix,
)
from packweight.tensor import PackedTensor, quantize

# Without a model, only its name says that a matrix is a table or a router and not a linear layer.
_NOT_LINEAR = re.compile(r"(embed(ding)?s?|embed_\w+|embd|embedding_table|wte|wpe|shared|bias|norm|\.gate)\.weight$")


def write_folder(checkpoint: Checkpoint, output: Path, format: str, options: dict[str, Any], report: Report) -> None:
    if isinstance(checkpoint, GGUFCheckpoint):
        is_model = "token_embd.weight" in checkpoint.tensors or "model_type" in str(checkpoint.metadata.get("config"))
    else:
        is_model = "model_type" in checkpoint.metadata
    (_write_model if is_model else _write_tensors)(checkpoint, output, format, options, report)


def _write_model(checkpoint: Checkpoint, output: Path, format: str, options: dict[str, Any], report: Report) -> None:
    from packweight.models.assemble import build_skeleton
    from packweight.models.folder.writing import ModelWriter
    from packweight.models.tokenizer import load_tokenizer
    from packweight.quantizer.planning import Plan, plan_model
    from packweight.quantizer.sources import checked_model
    from packweight.quantizer.weights import find_weights

    model, target = checked_model(checkpoint), FLOAT_DTYPES.get(format)
    config = model.config
    stated = config.dtype if config.dtype in FLOAT_DTYPES.values() else torch.bfloat16
    skeleton = build_skeleton(config)
    config.dtype = dtype = target or stated
    weights = find_weights(skeleton)
    plan = Plan({}, [], []) if target else plan_model(skeleton, weights, format, options)
    if not target and not plan.choices:
        raise PackweightError(f"{checkpoint.path} has no weight that {format} can hold; nf4 takes any shape")
    if plan.misfits:
        warnings.warn(
            f"{len(plan.misfits)} weights, such as {plan.misfits[0]}, stay dense: their rows do not fit {format}",
            stacklevel=2,
        )
    generation = model.generation_config() if skeleton.can_generate() else None
    with ModelWriter(output, config, None if target else format, generation) as writer:
        try:
            load_tokenizer(checkpoint.path).save_pretrained(writer.folder)
        except PackweightError as error:
            warnings.warn(f"{output} gets no tokenizer: {error}", stacklevel=2)
        for name, tensor in reported(model.tensors, checkpoint, report):
            with blaming(checkpoint, name):
                stored = dense(tensor, dtype if isinstance(tensor, PackedTensor) else target)
                if choice := plan.choices.get(name):
                    transposed = weights[name].transposed
                    stored = quantize(stored.mT if transposed else stored, choice.format, **choice.options)
                    stored = stored.mT if transposed else stored
            writer.add(name, stored)


def _write_tensors(checkpoint: Checkpoint, output: Path, format: str, options: dict[str, Any], report: Report) -> None:
    """A diffusers model or bare tensors, which keep their names."""
    target, packed = FLOAT_DTYPES.get(format), 0
    writer = FolderWriter(output, {} if isinstance(checkpoint, GGUFCheckpoint) else checkpoint.metadata)
    writer.biased = {name.removesuffix(".bias") for name in checkpoint.tensors if name.endswith(".bias")}
    with writer:
        for name, tensor in reported(stored_tensors(checkpoint), checkpoint, report):
            with blaming(checkpoint, name):
                stored = dense(tensor, target or (torch.bfloat16 if isinstance(tensor, PackedTensor) else None))
                if not target and _is_linear(name, stored):
                    stored, packed = quantize(stored, format, **options), packed + 1
            writer.add(name, stored)
        if not target and not packed:
            warn_of_no_matrix(checkpoint)


def _is_linear(name: str, tensor: Tensor) -> bool:
    is_matrix = tensor.dim() == 2 and tensor.is_floating_point() and not comfy.needs_float32(name, tensor.shape)
    return is_matrix and name.endswith(".weight") and not _NOT_LINEAR.search(name)
