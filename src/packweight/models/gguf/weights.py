"""A model's tensors from those of a GGUF file, and the reverse, one at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from packweight.architectures import ollama
from packweight.architectures.llama_cpp import loader_of
from packweight.architectures.matrices import DENSE_LAYERS, EMBEDDING, HEAD
from packweight.architectures.record import Architecture, layer_number
from packweight.architectures.rope import ROPE_TENSORS
from packweight.architectures.sizes import head_size, layer_config
from packweight.architectures.table import entry_for
from packweight.architectures.transforms import VALUE_HEAD_COLUMNS
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.gguf import pieces
from packweight.tensor import PackedTensor

# What some converters store as one tensor, joined by rows.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Stacks that the model holds as a list of layers. The table names each of them "<stack>.<number>".
_STACKED = ("altup_proj", "altup_unembd_proj")
_SHARED_EMBEDDINGS = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def read_weights(checkpoint: Checkpoint, entry: Architecture | None, config: Any) -> Iterator[tuple[str, Tensor]]:
    """(The model's name, untiled tensor). The file's pages behind each are released when the next is asked for."""
    # Largest first: a tensor is briefly in memory twice, and that costs least while the model is still empty.
    names = sorted(checkpoint.tensors, key=lambda name: (name not in (EMBEDDING, HEAD), _order(name)))
    waiting: dict[str, Tensor] = {}
    unreleased: list[str] = []
    for name in names:
        if entry and is_no_parameter(name, config):
            continue
        tensor = checkpoint.read(name)
        unreleased.append(name)
        try:
            ready = list(_convert(name, tensor, waiting, entry, config)) if entry else [(name, tensor)]
        except (PackweightError, RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise PackweightError(
                f"{checkpoint.path}: the tensor {name!r} of shape {list(tensor.shape)} does not fit a "
                f"{config.model_type} model with this config: {error}"
            ) from error
        del tensor
        while ready:
            yield ready.pop(0)
        while unreleased and not waiting:
            checkpoint.release(unreleased.pop())
    if waiting:
        raise PackweightError(
            f"{checkpoint.path} lacks the tensor that belongs with {next(iter(waiting))!r}; convert the model again"
        )


def _order(name: str) -> int:
    layer = layer_number(name)
    return -1 if layer is None else layer


def is_no_parameter(name: str, config: Any) -> bool:
    """Whether a file's tensor is no part of the model: RoPE's divisors, draft layers, a vision tower and the like."""
    # Layers past the last one predict further tokens, for speculative decoding.
    drafts = getattr(config, "num_nextn_predict_layers", None) or 0
    if name.startswith("blk.") and 0 <= _order(name) - config.num_hidden_layers < drafts:
        return True
    return name in ROPE_TENSORS + DENSE_LAYERS or name.endswith(".input_scale") or ollama.is_of_another_model(name)


def _convert(
    stored_name: str, stored: Tensor, waiting: dict[str, Tensor], entry: Architecture, config: Any
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, PackedTensor) and (stored.dim() < 2 or stored_name.endswith(".bias")):
        stored = stored.dequantize()
    for file_name, piece in _unfuse(ollama.tensor_name(entry.name, stored_name), stored, entry, config):
        name = entry.model_name(file_name)
        if name is None:
            raise PackweightError("the model has no such parameter. packweight.register_architecture can add a name")
        waiting[file_name] = piece
        needed = entry.file_names(name) or ()
        if all(part in waiting for part in needed):
            tensor = pieces.join(needed, [waiting.pop(part) for part in needed])
            for transform in entry.transforms_of(name):
                tensor = transform.read(tensor, config)
            yield name, tensor


def _unfuse(name: str, tensor: Tensor, entry: Architecture, config: Any) -> Iterable[tuple[str, Tensor]]:
    if (stack := name.removesuffix(".weight")) in _STACKED and tensor.dim() == 3:
        return ((f"{stack}.{number}.weight", tensor[number]) for number in range(len(tensor)))
    kind = name.split(".")[-2] if name.count(".") == 3 else ""
    if kind not in _FUSED:
        return [(name, tensor)]
    if kind == "attn_qkv":
        layer_types = getattr(config, "layer_types", None)
        is_linear = layer_types and layer_types[_order(name)] == "linear_attention"
        if is_linear or entry.model_name(name.replace(kind, "attn_q")) is None:
            return [(name, tensor)]
    dim = 1 if kind.endswith("_exps") else 0
    rows = tensor.shape[dim]
    if kind == "attn_qkv":
        layer = layer_config(config, _order(name))
        later = [layer.num_key_value_heads * head_size(layer)] * 2
    elif kind == "attn_qkv_gate":
        later = [config.linear_num_value_heads * config.linear_value_head_dim]
    else:
        later = [rows // 2]
    if rows <= sum(later):
        raise PackweightError("it has too few rows")
    return zip(fused_names(name), tensor.split([rows - sum(later), *later], dim), strict=True)


def fused_names(name: str) -> list[str]:
    """The tensors whose rows some converters join under this name. None for most names."""
    kind = name.split(".")[-2] if name.count(".") == 3 else ""
    return [name.replace(kind, part) for part in _FUSED.get(kind, ())]


def column_order(config: Any, name: str, columns: int) -> Tensor | None:
    """The model's input for each of the file's columns, for the few weights in which they differ."""
    moved = VALUE_HEAD_COLUMNS in entry_for(config).transforms_of(name)
    return VALUE_HEAD_COLUMNS.write(torch.arange(columns), config) if moved else None


def export_tensors(config: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """(GGUF name, tensor in the file's form) for each (model's name, tensor). Packed ones stay packed."""
    stacks: dict[str, dict[int, Tensor]] = {stack: {} for stack in _STACKED}
    for name, tensor in _export_each(config, tensors):
        stack = name.partition(".")[0]
        if stack not in stacks:
            yield name, tensor
            continue
        stacks[stack][_order(name)] = tensor
        if len(stacks[stack]) == config.altup_num_inputs - 1:
            yield f"{stack}.weight", torch.stack([layer for _, layer in sorted(stacks.pop(stack).items())])


def _export_each(config: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    entry = entry_for(config)
    for name, tensor in tensors:
        if name in _SHARED_EMBEDDINGS or (name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        file_names = entry.file_names(name)
        if file_names is None:
            raise PackweightError(f"a {entry.name} GGUF file has no place for the tensor {name!r}; save to a folder")
        tensor = tensor.detach()
        for transform in reversed(entry.transforms_of(name)):
            tensor = transform.write(tensor, config)
        if isinstance(tensor, PackedTensor) and any(part.layout.ordered for part in tensor.parts):
            raise PackweightError(
                f"the packed columns of {name!r} cannot be put in GGUF's order without cutting blocks; "
                "use `packweight quantize` on the source model, which reorders them first"
            )
        yield from zip(file_names, pieces.split(file_names, tensor, config), strict=True)
        if file_names == (EMBEDDING,) and config.tie_word_embeddings and loader_of(entry.name).needs_head:
            yield HEAD, tensor
