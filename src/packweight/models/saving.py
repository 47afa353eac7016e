"""Writes a model or a state dict: picks the container, and guards what is already there."""

import copy
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.architectures import comfy
from packweight.checkpoints.folder.companions import TOKENIZER, companions_in
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, SCHEMES, lacks_writer
from packweight.checkpoints.folder.writing import FolderWriter, Storage
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.publishing import Output
from packweight.errors import PackweightError
from packweight.formats.layout import Layout
from packweight.formats.planar import FLOAT_TYPES
from packweight.formats.registry import FORMATS
from packweight.models.folder.companions import save_tokenizer, write_companions
from packweight.models.origin import Origin, origin_of
from packweight.models.parameters import state_without_copies
from packweight.models.source_guard import is_source, refuse_loss_of_source
from packweight.tensor import PackedTensor


def save(
    model_or_state: nn.Module | Mapping[str, Tensor],
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    extended: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a `.gguf` file, or a folder in the layout of the weights' own ecosystem. A failure changes nothing.

    A vision tower that llama.cpp knows goes beside the file, into `mmproj-NAME.gguf`.

    Args:
        model_or_state: A module, or a dict of tensors.
        path: A name that ends in `.gguf`, or a folder.
        tokenizer: It is saved along. By default it is the one that the model was loaded with.
        extended: Keeps packed the HIGGS and nf4 layers that transformers cannot run, in a form that only packweight
            reads. Otherwise they are stored dense, with a warning. A mix of HIGGS widths is always extended.
        overwrite: Allows replacing the model's own unquantized source, or files in a folder without a checkpoint.

    Example:
        >>> pw.save(pw.from_pretrained("./model", format="q8_0"), "q8.gguf")
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(model_or_state, nn.Module | Mapping):
        raise PackweightError(
            f"`save` takes a module or a state dict and then a path, not a {type(model_or_state).__name__} "
            f"and a {type(path).__name__}"
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise PackweightError(f"tokenizer= takes what pw.load_tokenizer returns, not a {type(tokenizer).__name__}")
    source: Any = upstream.uncompiled(model_or_state)
    state, to_gguf = saved_state(source), Path(path).suffix.lower() == ".gguf"
    output = Output(path) if to_gguf else FolderOutput(path, overwrite=overwrite)
    if not isinstance(output, FolderOutput):
        with _guarded_outputs(source, overwrite) as claim:
            _write_gguf(claim(output), source, state, tokenizer, claim)
        return
    with guarding_source(output, source, overwrite) as is_own:
        storage = Storage(_needs_extension(output, state, extended), _needs_own_layout(output, state, extended))
        if is_transformers_model(source):
            write_companions(output, source, tokenizer, keep_present=is_own or not output.weights())
            write_model(output, source, state, storage)
        else:
            _write_tensors(output, source, state, tokenizer, storage)


def is_transformers_model(source: Any) -> bool:
    return hasattr(source, "all_tied_weights_keys") and hasattr(source.config, "model_type")


def saved_state(source: Any, given: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Of a module or a mapping, or else `given`, without a transformers model's tied copies."""
    own = dict(source.state_dict(keep_vars=True) if isinstance(source, nn.Module) else source)
    state = own if given is None else dict(given)
    _refuse_unsaveable(source, state)
    copies = own.keys() - state_without_copies(source).keys() if is_transformers_model(source) else ()
    return {name: tensor for name, tensor in state.items() if name not in copies}


@contextmanager
def guarding_source(output: Output, source: Any, overwrite: bool) -> Iterator[bool]:
    """Publishes the output, unless that loses the source. Yields whether it holds this very model now."""
    with _guarded_outputs(source, overwrite) as claim:
        origin, place, found = _origin(source), str(output.target), claim(output).identity()
        yield found in (origin.outputs.get(place), origin.sources.get(place))


@contextmanager
def _guarded_outputs(source: Any, overwrite: bool) -> Iterator[Callable[[Output], Output]]:
    """Yields what claims an output. All are published at the end, unless one of them would lose the source."""
    origin, outputs = _origin(source), []
    with ExitStack() as stack:

        def claim(output: Output) -> Output:
            outputs.append(stack.enter_context(output))
            return output

        yield claim
        for output in outputs:
            if not overwrite and output.identity() != origin.outputs.get(str(output.target)):
                refuse_loss_of_source(output, origin, source)
    for output in outputs:
        (origin.sources if is_source(output, origin) else origin.outputs)[str(output.target)] = output.identity()


def _origin(source: Any) -> Origin:
    return origin_of(source) if isinstance(source, nn.Module) else Origin()


def _refuse_unsaveable(source: Any, state: Mapping[str, Tensor]) -> None:
    if getattr(source, "peft_config", None) and any(".base_layer." in name for name in state):
        raise PackweightError(
            "this model has adapters; save them alone with the PeftModel's `save_pretrained`, or merge them first, "
            "with `merge_and_unload()` or `packweight quantize BASE OUTPUT --adapter ADAPTER`"
        )
    for name, tensor in state.items():
        is_cut = isinstance(tensor, PackedTensor) and any(part.layout.spare_columns for part in tensor.parts)
        if is_cut or hasattr(tensor, "device_mesh"):
            raise PackweightError(
                f"cannot save {name!r}, which is one rank's share of a weight; save the model before it is split"
            )


def _write_gguf(
    output: Output, source: Any, state: dict[str, Tensor], tokenizer: Any, claim: Callable[[Output], Output]
) -> None:
    """A transformers model gets llama.cpp's names and keys. Anything else keeps its own names, as ComfyUI expects."""
    if is_transformers_model(source):
        from packweight.models.gguf.export_model import ModelGGUFWriter

        ModelGGUFWriter(output, source, state, tokenizer, claim).write(state.items())
        return
    if tokenizer is not None:
        raise PackweightError(
            f"cannot write {output.path}: a GGUF file holds a tokenizer only with a transformers model"
        )
    family = comfy.family(list(map(str, state)))
    if family and isinstance(source, nn.Module):
        for name, tensor in state.items():
            if type(tensor) is not PackedTensor and tensor.dtype == torch.bfloat16:
                state[name] = tensor.float() if comfy.needs_float32(name, tensor.shape) else tensor
    GGUFWriter(output, getattr(source, "gguf_keys", comfy.keys(family)), state.items()).write(state.items())


def packed_formats(state: Mapping[str, Tensor]) -> list[str]:
    packed = (tensor for tensor in state.values() if isinstance(tensor, PackedTensor))
    return list(dict.fromkeys(part.layout.format for tensor in packed for part in tensor.parts))


def quantized_layouts(state: Mapping[str, Tensor]) -> set[Layout]:
    packed = (tensor for tensor in state.values() if isinstance(tensor, PackedTensor))
    return {part.layout for tensor in packed for part in tensor.parts if part.layout.format not in FLOAT_TYPES}


def _needs_own_layout(output: Output, state: Mapping[str, Tensor], extended: bool) -> bool:
    layouts = quantized_layouts(state)
    if (is_needed := lacks_writer(layouts)) and not extended:
        formats = " and ".join(sorted({layout.format for layout in layouts}))
        warnings.warn(
            f"these {formats} weights are written in packweight's own layout, so only packweight reads {output.path}",
            stacklevel=3,
        )
    return is_needed


def _needs_extension(output: Output, state: Mapping[str, Tensor], extended: bool) -> bool:
    mixed = [format for format in packed_formats(state) if FORMATS[format].mixes_are_ours]
    if not extended and len(mixed) > 1:
        warnings.warn(
            f"no other runtime can express a mix of {' and '.join(mixed)}, so only packweight reads {output.path}",
            stacklevel=3,
        )
    return extended or len(mixed) > 1


def write_model(output: FolderOutput, model: Any, state: dict[str, Tensor], storage: Storage) -> None:
    from packweight.models.folder.writing import ModelWriter

    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    format = next((format for format in packed_formats(state) if format not in FLOAT_TYPES), None)
    stored = next((FLOAT_TYPES[format] for format in packed_formats(state) if format in FLOAT_TYPES), None)
    scheme = SCHEMES.get(SCHEME_OF_FORMAT.get(format or "", ""))
    narrows = not (scheme and scheme.runs_in_transformers)  # see ModelWriter.add
    writer = ModelWriter(output, config, format, model.generation_config if model.can_generate() else None, storage)
    for name, tensor in state.items():
        writer.add(name, _narrowed(tensor, stored) if stored and narrows else tensor)
    writer.finish()


def _write_tensors(
    output: FolderOutput, source: Any, state: dict[str, Tensor], tokenizer: Any, storage: Storage
) -> None:
    """Weights alone replace only the weights of the folder's model. A diffusers model brings its config."""
    config = json.loads(source.to_json_string()) if hasattr(source, "to_json_string") else None
    if config is None:
        present = [*companions_in(output.target), "generation_config.json"]
        output.kept |= {name for name in present if tokenizer is None or not TOKENIZER.fullmatch(name)}
    FolderWriter(output, state, config, storage).write(state)
    if tokenizer is not None:
        save_tokenizer(output, tokenizer)


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What loading widened gets its stored dtype back, if that changes no value."""
    if isinstance(tensor, PackedTensor) or tensor.dtype != torch.float32 or tensor.is_meta:
        return tensor
    narrow = tensor.detach().to(dtype)
    return narrow if torch.equal(narrow.float(), tensor) else tensor
