"""A stock transformers model around given tensors. No weight is ever initialised, or held twice for long."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packweight.errors import PackweightError
from packweight.kernels.memory import return_freed_memory
from packweight.models.configs import explain_failure, model_class
from packweight.models.equip import equip
from packweight.models.parameters import pack_floats
from packweight.models.placement import Device, resolve_device, resolve_dtype
from packweight.tensor import PackedTensor

State = dict[str, Tensor] | Iterable[tuple[str, Tensor]]

_NAMES_SHOWN = 8
# A smaller dense tensor is copied, so that a few norms do not keep a whole file mapped.
_LARGEST_COPY = 1 << 22
# No tensor backs the size of a buffer that the model computes, so a config could ask for any.
MAX_COMPUTED_BYTES = 1 << 28


class MisfitError(PackweightError):
    """The tensors or the config make no model. The message does not name their file."""


def build_model(
    config: Any,
    state: State,
    dtype: torch.dtype | str | None,
    device: Device,
    split: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Any:
    """The model in eval mode. `state` has its parameter names, and is consumed. `options` go to transformers.

    For tensor parallelism, `split` makes the Splitter of the empty model.
    """
    device = resolve_device(device)
    dtype = resolve_dtype(dtype, device)
    model = build_skeleton(config, dtype, **options)
    places = model.state_dict(keep_vars=True)
    splitter = split(model) if split else None
    loaded: dict[str, Tensor] = {}
    unexpected = []
    for name, tensor in _drain(state) if isinstance(state, dict) else state:
        if name in places:
            kept_as = torch.float32 if _stays_float32(model, name, dtype) else places[name].dtype
            tensor = _prepare(model, name, places[name], tensor, kept_as)
            loaded[name] = _move(splitter.share(name, tensor) if splitter else tensor, places[name], kept_as, device)
        elif not is_disposable(model, name):
            unexpected.append(name)
        del tensor
    _tie(model, loaded)
    if (missing := [name for name in places if name not in loaded]) or unexpected:
        raise MisfitError(
            f"the tensors do not make a {type(model).__name__}. Missing: {_some(missing)}. "
            f"Unexpected: {_some(unexpected)}. Check that the files are complete and the config is theirs"
        )
    # Only now have the config's sizes been checked against real tensors.
    _compute_buffers(model, places.keys(), device)
    for name, tensor in loaded.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
    equip(model)
    if splitter:
        splitter.finish()
    return_freed_memory()
    return model.eval()


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """The model on the meta device."""
    try:
        with torch.device("meta"):
            model = model_class(config)._from_config(config, dtype=dtype, **options)
    except Exception as error:  # a model's constructor fails in its own way at each bad size or option
        cause = explain_failure(config, error)
        raise MisfitError(f"transformers cannot build this {config.model_type} model: {cause}") from error
    config.architectures = [type(model).__name__]
    return model


def _drain(state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name in list(state):
        yield name, state.pop(name)


def _prepare(model: Any, name: str, place: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.shape != place.shape:
        # libggml drops leading dimensions of size 1.
        if tensor.dim() > place.dim() or (1,) * (place.dim() - tensor.dim()) + tuple(tensor.shape) != place.shape:
            raise MisfitError(f"{name} has shape {list(tensor.shape)}, but the config asks for {list(place.shape)}")
        tensor = tensor.reshape(place.shape)
    if place.is_floating_point() and not tensor.is_floating_point():
        raise MisfitError(f"{name} holds {tensor.dtype} values, where the model needs floating-point ones")
    module = model.get_submodule(name.rpartition(".")[0])
    is_weight = isinstance(place, nn.Parameter) and tensor.dim() > 1 and not name.endswith("bias")
    if isinstance(tensor, PackedTensor):
        if not is_weight or "Norm" in type(module).__name__:
            tensor = tensor.dequantize(dtype)
    elif is_weight and tensor.itemsize == 2 and tensor.dtype != dtype and _multiplies(model, module, tensor):
        # Converting would double its size, or round it.
        transposed = isinstance(module, Conv1D) or (tensor.dim() == 3 and getattr(module, "is_transposed", False))
        tensor = pack_floats(tensor.mT).mT if transposed else pack_floats(tensor)
    return tensor


def _move(tensor: Tensor, place: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(tensor, PackedTensor):
        moved = cast(PackedTensor, tensor.to(device, dtype))
        return nn.Parameter(moved.tiled(), requires_grad=False)
    tensor = tensor.detach().to(device, dtype, copy=tensor.nbytes <= _LARGEST_COPY).contiguous()
    return nn.Parameter(tensor, place.requires_grad) if isinstance(place, nn.Parameter) else tensor


def _multiplies(model: Any, module: nn.Module, weight: Tensor) -> bool:
    """Whether the module does with its weight only what kernels do. Position tables are often sliced instead."""
    if isinstance(module, nn.Embedding):
        return module.num_embeddings == getattr(model.config.get_text_config(), "vocab_size", None)
    return isinstance(module, nn.Linear | Conv1D) or (weight.dim() == 3 and hasattr(module, "is_transposed"))


def _stays_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Models list the modules that overflow in float16, and those that need more than any 16 bits."""
    listed = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        listed += model._keep_in_fp32_modules or ()
    return any(f".{module}." in f".{name}." for module in listed)


def is_disposable(model: Any, name: str) -> bool:
    """Buffers that the model computes for itself, and what its class declares that checkpoints may hold besides."""
    patterns = [r"rotary_emb\.inv_freq$", *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, name) for pattern in patterns) or name in dict(model.named_buffers())


def _tie(model: Any, loaded: dict[str, Tensor]) -> None:
    """Gives each tied parameter that was not stored the very tensor of one that was."""
    ties = model.all_tied_weights_keys
    for target, source in list(ties.items()):
        if target in loaded and source in loaded:
            del ties[target]
        elif target in loaded:
            loaded[source] = loaded[target]
    # An encoder and a decoder share their embedding even where the head is distinct.
    shared = {target: source for target, source in (model._tied_weights_keys or {}).items() if "embed_tokens" in target}
    for target, source in (shared | ties).items():
        if source in loaded:
            loaded.setdefault(target, loaded[source])


def _compute_buffers(model: Any, stored: Iterable[str], device: torch.device) -> None:
    """Fills the buffers that no checkpoint holds, such as RoPE's frequencies, by transformers' own initialisation."""
    pending = []
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name not in stored:
            if buffer.nbytes > MAX_COMPUTED_BYTES:
                raise MisfitError(
                    f"the config asks for {buffer.nbytes:,} bytes for {name}, and the limit is {MAX_COMPUTED_BYTES:,}; "
                    "repair it, or ask for a shorter context with max_position_embeddings="
                )
            owner, _, attribute = name.rpartition(".")
            pending.append(model.get_submodule(owner))
            setattr(
                pending[-1], attribute, torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
            )
    # The innermost model knows how to initialise a module. Parameters are still on the meta device, and cost nothing.
    owners = {module: part for part in model.modules() if hasattr(part, "_init_weights") for module in part.modules()}
    with torch.no_grad():
        for module in dict.fromkeys(pending):
            owners[module]._init_weights(module)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more if names else "none"
