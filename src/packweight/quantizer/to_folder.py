"""Quantizes or dequantizes a checkpoint of any kind into a folder, a tensor at a time."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from packweight.architectures import comfy
from packweight.checkpoints.folder.files import read_json
from packweight.checkpoints.folder.writing import FolderWriter
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.quantizer import ranks
from packweight.quantizer.budget import fit_tensors
from packweight.quantizer.planning import Choice, pack
from packweight.quantizer.streaming import (
    Job,
    blaming,
    dense,
    is_transformers,
    reported,
    stored_tensors,
    warn_of_no_matrix,
)
from packweight.tensor import PackedTensor

# Without a model, only its name says that a matrix is a table or a router and not a linear layer.
_NOT_LINEAR = re.compile(r"(embed(ding)?s?|embed_\w+|embd|embedding_table|wte|wpe|shared|bias|norm|\.gate)\.weight$")


def write_folder(job: Job, output: Path) -> None:
    (_write_model if is_transformers(job.checkpoint) else _write_tensors)(job, output)
    if job.format == "higgs" and "packweight" in read_json(output / "config.json").get("quantization_config", {}):
        warnings.warn(f"no other runtime can express this mix, so only packweight reads {output}", stacklevel=2)


def _write_model(job: Job, output: Path) -> None:
    from packweight.models.assemble import build_skeleton
    from packweight.models.folder.writing import ModelWriter
    from packweight.models.tokenizer import load_tokenizer
    from packweight.quantizer.sources import checked_model
    from packweight.quantizer.transformers_model import plan_checkpoint, quantized_tensors

    checkpoint = job.checkpoint
    model, target = checked_model(checkpoint), FLOAT_TYPES.get(job.format)
    config = model.config
    stated = config.dtype if config.dtype in FLOAT_TYPES.values() else torch.bfloat16
    generation = model.generation_config() if build_skeleton(config).can_generate() else None

    def unpacked() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in reported(model.tensors, checkpoint, job.report):
            with blaming(checkpoint, name):
                stored = dense(tensor, target or (stated if isinstance(tensor, PackedTensor) else None))
            yield name, stored

    tensors = unpacked() if target else quantized_tensors(job, unpacked(), *plan_checkpoint(job, config))
    config.dtype = target or stated
    format = None if target else job.format
    with ranks.on_first(ModelWriter, output, config, format, generation, format == "higgs") as writer:
        try:
            load_tokenizer(checkpoint.path).save_pretrained(writer.folder)
        except PackweightError as error:
            warnings.warn(f"{output} gets no tokenizer: {error}", stacklevel=2)
        for name, tensor in tensors:
            writer.add(name, tensor)


def _write_tensors(job: Job, output: Path) -> None:
    """A diffusers model or bare tensors, which keep their names."""
    checkpoint, target, packed = job.checkpoint, FLOAT_TYPES.get(job.format), 0
    uniform, chosen = Choice(job.format, {} if job.bits is None else {"bits": job.bits}), {}
    if job.format == "higgs":
        chosen = fit_tensors(job, lambda: (item for item in stored_tensors(checkpoint) if _is_linear(*item)))
    config = {} if isinstance(checkpoint, GGUFCheckpoint) else checkpoint.metadata
    writer = ranks.on_first(FolderWriter, output, config, extended=job.format == "higgs")
    writer.biased = {name.removesuffix(".bias") for name in checkpoint.tensors if name.endswith(".bias")}
    with writer:
        for name, tensor in reported(stored_tensors(checkpoint), checkpoint, job.report):
            with blaming(checkpoint, name):
                stored = dense(tensor, target or (torch.bfloat16 if isinstance(tensor, PackedTensor) else None))
                if not target and _is_linear(name, stored):
                    stored, packed = ranks.share(stored, pack, chosen.get(name, uniform)), packed + 1
            writer.add(name, stored)
        if not target and not packed:
            warn_of_no_matrix(checkpoint)


def _is_linear(name: str, tensor: Tensor) -> bool:
    is_matrix = tensor.dim() == 2 and tensor.is_floating_point() and not comfy.needs_float32(name, tensor.shape)
    return is_matrix and name.endswith(".weight") and not _NOT_LINEAR.search(name)
