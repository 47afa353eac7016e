"""A checkpoint as a stream of tensors: those of a transformers model, or the stored ones under their own names."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packweight.architectures import comfy
from packweight.architectures.matrices import EMBEDDING
from packweight.checkpoints.adapter import adapter_files
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder.companions import companions_in
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.gguf.checkpoint import SHARD_NAME
from packweight.errors import PackweightError
from packweight.formats.format import Format
from packweight.formats.registry import FORMATS
from packweight.models.origin import origin_of, vocabulary_size
from packweight.models.parameters import same_values, state_without_copies
from packweight.models.placer import assign
from packweight.quantizer import inventory
from packweight.quantizer.inventory import Inventory
from packweight.quantizer.progress import Report, silent
from packweight.tensor import PackedTensor

if TYPE_CHECKING:
    from packweight.models.pretrained import StoredModel


class Source(ABC):
    shapes: dict[str, tuple[int, ...]]  # of each tensor that `tensors` gives

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.files = source_files(checkpoint)  # all that a run reads
        self.merged: Collection[str] = ()  # the tensors that an adapter has changed, which are float32

    @abstractmethod
    def inventory(self, format: Format) -> Inventory: ...

    @abstractmethod
    def _read(self) -> Iterator[tuple[str, Tensor]]: ...

    def tensors(self, report: Report = silent, stage: str = "quantizing") -> Iterator[tuple[str, Tensor]]:
        """Asking for the next releases the file's pages behind the last."""
        done, total = 0, sum(map(math.prod, self.shapes.values()))
        report(stage, 0, 100)
        for name, tensor in self._read():
            yield name, tensor
            done += tensor.numel()
            report(stage, 100 * done // max(total, 1), 100)


class TensorSource(Source):
    """A llama.cpp file, a diffusion model or bare tensors. ComfyUI's GGUF files hold the diffusion model alone."""

    def __init__(self, checkpoint: Checkpoint, to_gguf: bool) -> None:
        super().__init__(checkpoint)
        self.is_llama_file = to_gguf and _is_llama_file(checkpoint)
        names = checkpoint.tensors
        self.names = comfy.stored_names(names) if to_gguf and not self.is_llama_file else {name: name for name in names}
        self.shapes = {new: names[name].shape for name, new in self.names.items()}
        if left_out := len(names) - len(self.names):
            warnings.warn(f"{left_out} tensors outside {comfy.PREFIX}* are left out, as ComfyUI expects", stacklevel=2)

    def inventory(self, format: Format) -> Inventory:
        stored = {new: self.checkpoint.tensors[name] for name, new in self.names.items()}
        if self.is_llama_file:
            found = inventory.of_llama_file(self.shapes, self.checkpoint.metadata)
        else:
            found = inventory.of_tensors(self.shapes, format)
        holds_floats = {name for name, info in stored.items() if info.format in FORMATS or info.format[0] == "f"}
        return found.without({name for name, info in stored.items() if name not in holds_floats or 0 in info.shape})

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        for name, new_name in self.names.items():
            yield new_name, self.checkpoint.read(name)
            self.checkpoint.release(name)


class ModelSource(Source):
    """Its tensors make the whole model, each tied one once, so that nothing is written that would not load."""

    tokenizer: Any = None  # one that takes the place of the checkpoint's
    is_folded = False  # its weights hold the config's multipliers

    def __init__(self, checkpoint: Checkpoint, stored: "StoredModel | None" = None) -> None:
        from packweight.models.pretrained import open_model

        super().__init__(checkpoint)
        self.stored = stored or open_model(checkpoint)
        self.model: Any = self.stored.skeleton()
        if isinstance(checkpoint, GGUFCheckpoint):
            self._untie_distinct_copies()
        self.state = state_without_copies(self.model)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.state.items()}

    def _untie_distinct_copies(self) -> None:
        """T5's config ties the head even where it is a weight of its own. Reading a folder has seen to this already."""
        stored, ties = self.checkpoint, self.model.all_tied_weights_keys
        for copy, source in list(ties.items()):
            if {copy, source} <= stored.tensors.keys() and not same_values(stored.read(copy), stored.read(source)):
                assign(self.model, {copy: nn.Parameter(torch.empty_like(self.model.get_parameter(copy)))})
                del ties[copy]

    def fold_multipliers(self) -> None:
        """Where a GGUF file holds them in its weights, they have to be there before those are quantized."""
        from packweight.models.gguf.form import llama_form

        form, stored = llama_form(self.model), self.stored
        if form is None or (multipliers := form.architecture.multipliers) is None:
            return

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in stored.tensors():
                scale = multipliers.transform(name)
                values = tensor.dequantize(torch.float32) if isinstance(tensor, PackedTensor) else tensor
                scaled = scale.write(values, form.config)
                yield name, tensor if scaled is values else scaled

        self.stored, self.is_folded = replace(stored, config=deepcopy(stored.config), tensors=tensors), True
        for config in (self.stored.config, self.model.config):
            form.architecture.drop_multipliers(config)

    def inventory(self, format: Format) -> Inventory:
        return inventory.of_model(self.model, format)

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        from packweight.models.assemble import is_disposable

        path, kind = self.checkpoint.path, type(self.model).__name__
        names = {id(tensor): name for name, tensor in self.state.items()}
        places, missing = self.model.state_dict(keep_vars=True), dict(self.shapes)
        for stored, tensor in self.stored.tensors():
            if stored not in places:
                if is_disposable(self.model, stored):
                    continue
                raise PackweightError(f"{path}: a {kind} has no parameter {stored!r}; check config.json")
            name = stored if stored in self.shapes else names[id(places[stored])]
            if (shape := missing.pop(name, None)) is None:
                if isinstance(self.checkpoint, GGUFCheckpoint):  # early files hold T5's embedding three times
                    continue
                raise PackweightError(f"{path}: {stored!r} differs from {name!r}, though a {kind} ties the two")
            if tensor.numel() != math.prod(shape):
                raise PackweightError(f"{path}: {stored!r} has shape {list(tensor.shape)}, not {list(shape)}")
            if isinstance(tensor, PackedTensor) and tensor.format == "f8_e4m3":  # its scale has no place in the plan
                tensor = tensor.dequantize(torch.float32)
            yield name, tensor if tensor.shape == shape else tensor.reshape(shape)
        if missing:
            raise PackweightError(
                f"{path} lacks {len(missing)} tensors of a {kind}, such as {next(iter(missing))!r}; fetch it again"
            )


class MergedSource(ModelSource):
    """The model with an adapter merged in, whose tensors are in `file`."""

    def __init__(self, checkpoint: Checkpoint, file: Path) -> None:
        from packweight.models.lora.merging import Merge
        from packweight.models.lora.tokenizer import adapter_tokenizer, stop_at_its_end_token

        base = ModelSource(checkpoint)
        merge = Merge(file, base.model, base.stored.config)
        stored = replace(base.stored, config=merge.config, tensors=lambda: merge.applied(base.tensors()))
        super().__init__(checkpoint, stored)
        self.files += adapter_files(file)
        self.merged = merge.changes.keys()
        self.tokenizer = adapter_tokenizer(file, origin_of(base.model).tokenizer)
        if self.tokenizer is not None:
            stop_at_its_end_token(self.model, self.tokenizer)
        self._check_tokenizer(file, vocabulary_size(base.model.config) or 0)

    def _check_tokenizer(self, file: Path, old_rows: int) -> None:
        from packweight.models.lora.tokenizer import has_own_tokenizer

        origin, rows = origin_of(self.model), vocabulary_size(self.model.config) or 0
        if not has_own_tokenizer(file):
            if rows > old_rows and origin.has_tokenizer:
                raise PackweightError(
                    f"the adapter {file} has {rows} tokens and the base model {old_rows}; save the tokenizer that it "
                    "was trained with in its folder"
                )
        # Some base models are published with a few tokens that have no row.
        elif 0 < rows < len(self.tokenizer) and len(self.tokenizer) > len(origin.tokenizer() or ()):
            raise PackweightError(
                f"the tokenizer beside {file} has {len(self.tokenizer)} tokens, and the adapter's embedding only "
                f"{rows} rows; save the adapter with save_embedding_layers=True"
            )


def is_transformers(checkpoint: Checkpoint) -> bool:
    if isinstance(checkpoint, GGUFCheckpoint):
        return _is_llama_file(checkpoint) or "model_type" in str(checkpoint.metadata.get("config"))
    return "model_type" in checkpoint.metadata


def open_source(checkpoint: Checkpoint, to_gguf: bool, needs_model: bool, adapter: Path | None = None) -> Source:
    """From one llama.cpp file to another no model is needed, so every architecture works and nothing else changes."""
    if adapter and not is_transformers(checkpoint):
        raise PackweightError(f"{checkpoint.path} is no transformers model, so no adapter can be merged into it")
    is_copy = to_gguf and _is_llama_file(checkpoint) and not needs_model and not adapter
    if is_copy or not is_transformers(checkpoint):
        return TensorSource(checkpoint, to_gguf)
    source = MergedSource(checkpoint, adapter) if adapter else ModelSource(checkpoint)
    if to_gguf:
        source.fold_multipliers()
    return source


def source_files(checkpoint: Checkpoint) -> list[Path]:
    """All that a run reads of it."""
    path = checkpoint.path
    if isinstance(checkpoint, GGUFCheckpoint):
        shard = SHARD_NAME.fullmatch(path.name)
        siblings = path.parent.iterdir() if shard else ()
        return [
            path,
            *(each for each in siblings if shard and each != path and each.name.startswith(shard["stem"] + "-0")),
        ]
    folder = path if path.is_dir() else path.parent
    weights = [each for each in path.iterdir() if each.suffix in (".safetensors", ".bin")] if path.is_dir() else [path]
    others = [folder / name for name in ("config.json", "generation_config.json", *companions_in(folder))]
    return [file for file in weights + others if file.is_file()]


def _is_llama_file(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint, GGUFCheckpoint) and EMBEDDING in checkpoint.tensors
