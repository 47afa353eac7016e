"""Where the encoded tensors of a checkpoint go. Making a sink refuses all that can be known before any are encoded."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from packweight.architectures import comfy
from packweight.checkpoints.folder.companions import companions_in
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.folder.writing import FolderWriter, Storage
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.gguf.file_types import file_type_keys
from packweight.checkpoints.gguf.writing import PLAIN_TYPES, GGUFWriter
from packweight.checkpoints.publishing import Output
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.planar import FLOAT_TYPES
from packweight.models.folder.companions import write_companions
from packweight.models.origin import origin_of, read_origin, write_files
from packweight.quantizer.encoding import Tensors, dense, is_kept, naming
from packweight.quantizer.plan import Plan
from packweight.quantizer.sources import ModelSource, Source, TensorSource
from packweight.tensor import PackedTensor

Claim = Callable[[Output], Output]

# What a folder's layout may add: for each packed matrix, tables and settings, and then the configs.
_MATRIX_EXTRA, _CONFIGS = 4 << 10, 16 << 10


class Sink(Protocol):
    def write(self, tensors: Tensors) -> None: ...

    def size_beside(self, tensors: Tensors) -> int:
        """At most what the output takes with the tensors that are not packed, beside the weights that are."""


def prepared(source: Source, tensors: Tensors, plan: Plan, to_gguf: bool) -> Iterator[tuple[str, Tensor]]:
    """The tensors that are not to be packed get their type, and are checked."""
    target = FLOAT_TYPES.get(plan.recipe.name)
    for name, tensor in tensors:
        is_packed = isinstance(tensor, PackedTensor)
        with naming(name):
            if plan.weight(name):  # the folder formats take the type of their scales from it
                tensor = tensor.to(_stated_dtype(source)) if is_packed and not to_gguf else tensor
            elif not tensor.is_floating_point():
                tensor = tensor.long() if to_gguf and tensor.dtype not in PLAIN_TYPES else tensor
            elif not tensor.dim() and tensor.isinf():  # a limit that does not apply, as Gemma 4's towers have
                tensor = tensor.float()
            elif not to_gguf:
                is_widened = is_packed or name in source.merged
                tensor = dense(tensor, target or (_stated_dtype(source) if is_widened else None))
            elif isinstance(source, TensorSource) and not source.is_llama_file:
                tensor = dense(tensor, _comfy_dtype(name, tensor, target))
            else:
                tensor = dense(tensor)
        yield name, tensor


def open_sink(output: Output, source: Source, plan: Plan, keys: dict[str, Any], claim: Claim) -> Sink:
    """`keys` go into a GGUF file besides. `claim` makes a further file one of the run's outputs."""
    if isinstance(output, FolderOutput):
        return _FolderSink(output, source, plan)
    return _gguf_sink(output, source, plan, keys, claim)


def _gguf_sink(output: Output, source: Source, plan: Plan, keys: dict[str, Any], claim: Claim) -> Sink:
    keys = file_type_keys(plan.recipe.fixed) | keys
    if isinstance(source, ModelSource):
        from packweight.models.gguf.export_model import ModelGGUFWriter

        planned = {name: _stand_in(name, tensor, plan) for name, tensor in source.state.items()}
        return ModelGGUFWriter(output, source.model, planned, source.tokenizer, claim, keys, _tower_dtype(source, plan))
    assert isinstance(source, TensorSource)
    checkpoint, planned = source.checkpoint, {}
    for stored, name in source.names.items():
        weight, tensor = plan.weight(name), torch.empty(source.shapes[name], device="meta")
        if weight and checkpoint.tensors[stored].format == plan.choices[name].format.name == "f8_e4m3":
            tensor = checkpoint.read(stored)  # it may be kept, with a scale beside it
        planned[name] = (
            tensor if weight and is_kept(tensor, weight, plan.choices[name]) else _stand_in(name, tensor, plan)
        )
    loaded = checkpoint.keys_to_save() if isinstance(checkpoint, GGUFCheckpoint) else {}
    loaded = {key: value for key, value in loaded.items() if not key.startswith("quantize.")}
    family = {} if source.is_llama_file else comfy.keys(comfy.family(source.shapes))
    return GGUFWriter(output, family | loaded | keys, planned.items())


class _FolderSink:
    def __init__(self, output: FolderOutput, source: Source, plan: Plan) -> None:
        recipe, checkpoint = plan.recipe, source.checkpoint
        extended = recipe.is_budget and recipe.format.mixes_are_ours
        writer: Any
        if isinstance(source, ModelSource):
            from packweight.models.folder.writing import ModelWriter

            model = source.model
            config = copy.deepcopy(source.stored.config)
            config.dtype = FLOAT_TYPES.get(recipe.name) or _stated_dtype(source)
            format, generation = recipe.format, model.generation_config if model.can_generate() else None
            writer = ModelWriter(
                output, config, None if format.lossless else format.name, generation, Storage(extended)
            )
            write_companions(output, model, source.tokenizer, keep_present=False)
            has_tokenizer = source.tokenizer is not None or origin_of(model).has_tokenizer
            if not has_tokenizer and model.main_input_name == "input_ids":
                warnings.warn(f"{output.path} gets no tokenizer, as {checkpoint.path} has none", stacklevel=2)
        else:
            in_gguf = isinstance(checkpoint, GGUFCheckpoint)
            writer = FolderWriter(output, source.shapes, {} if in_gguf else checkpoint.metadata, Storage(extended))
            writer.biased = {name.removesuffix(".bias") for name in source.shapes if name.endswith(".bias")}
            if checkpoint.path.is_dir():
                files = read_origin(checkpoint.path).files
                write_files(output.draft, {name: files[name] for name in companions_in(checkpoint.path)})
        self._output, self._plan, self._writer, self._is_extended = output, plan, writer, extended

    def write(self, tensors: Tensors) -> None:
        for name, tensor in tensors:
            self._writer.add(name, tensor)
        self._writer.finish()
        path, config = self._output.path, self._output.draft / "config.json"
        if self._is_extended and '"packweight"' in config.read_text(encoding="utf-8"):
            warnings.warn(f"no other runtime can express this mix, so only packweight reads {path}", stacklevel=2)

    def size_beside(self, tensors: Tensors) -> int:
        shapes = [self._plan.inventory.weights[name].shape for name in self._plan.choices]
        # ExLlamaV2 stores the order of the inputs in both directions.
        extras = sum(math.prod(shape[:-2]) * (_MATRIX_EXTRA + 2 * shape[-1]) for shape in shapes)
        values = sum(tensor.nbytes for _, tensor in tensors)
        return self._output.draft_size() + self._writer.header_room + _CONFIGS + extras + values


def _stated_dtype(source: Source) -> torch.dtype:
    stated: Any = source.stored.config.dtype if isinstance(source, ModelSource) else None
    return stated if stated in FLOAT_TYPES.values() else torch.bfloat16


def _tower_dtype(source: Source, plan: Plan) -> torch.dtype:
    """A tower is small, and loses more to quantizing than a language model does."""
    has_bf16 = any(info.format == "bf16" for info in source.checkpoint.tensors.values())
    return FLOAT_TYPES.get(plan.recipe.name) or (torch.bfloat16 if has_bf16 else torch.float16)


def _comfy_dtype(name: str, tensor: Tensor, target: torch.dtype | None) -> torch.dtype | None:
    if comfy.needs_float32(name, tensor.shape):
        return None if tensor.dtype == torch.float16 and tensor.dim() <= 4 else torch.float32
    return target or (torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float16)


def _stand_in(name: str, tensor: Tensor, plan: Plan) -> Tensor:
    """What the header needs to know of a tensor before it is encoded: only a reshape changes its entry's size."""
    weight = plan.weight(name)
    if weight is None or weight.transposed or weight.shape == weight.tensor_shape:
        return tensor
    layout = Layout("q8_0", "q8_0", weight.shape[-1])
    rows = torch.empty(*weight.shape[:-1], layout.row_bytes, dtype=torch.uint8, device="meta")
    return PackedTensor([PackedMatrix(layout, rows)], weight.tensor_shape)
