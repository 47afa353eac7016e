"""Loads a checkpoint into any module, with its weights packed."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from packweight import upstream
from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.source import Source, open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.models.diffusion import renamed_for_diffusers
from packweight.models.equip import equip
from packweight.models.matching import Match, match
from packweight.models.origin import origin_of
from packweight.models.placement import Device, resolve_device
from packweight.models.placer import Place, assign, find_places, stays_float32, value_for
from packweight.tensor import PackedTensor
from packweight.tensor.packed import DTYPES
from packweight.tensor.parts import flatten

Module = TypeVar("Module", bound=nn.Module)

KNOWN_PREFIXES = ("model.diffusion_model.", "diffusion_model.")


@on_cpu()
def load_into(
    module: Module,
    source: Source | Mapping[str, Tensor],
    *,
    prefix: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    **hub: Any,
) -> Module:
    if not isinstance(module, nn.Module):
        raise PackweightError(f"load_into takes a torch.nn.Module and then a source, not {type(module).__name__}")
    if dtype is not None and dtype not in DTYPES:
        raise PackweightError(f"dtype should be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
    device = None if device is None else resolve_device(device)
    if isinstance(source, Mapping):
        if hub or not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in source.items()):
            raise PackweightError("a state dict maps names to tensors, and takes only prefix, dtype and device")
        checkpoint, where, names, read = None, "the state dict", list(source), source.__getitem__
    else:
        checkpoint = open_checkpoint(source, **hub)
        if isinstance(checkpoint, FolderCheckpoint):
            checkpoint.refuse_adapter()
        where, names, read = str(checkpoint.path), list(checkpoint.tensors), checkpoint.read
    places = find_places(module)
    prefix = _choose_prefix(prefix, names, places, where)
    state = {name.removeprefix(prefix): read(name) for name in names if name.startswith(prefix)}
    if isinstance(checkpoint, FolderCheckpoint):
        state = {
            name: each for name, each in state.items() if name in places or not checkpoint.is_filler(prefix + name)
        }
    stored_names = {_storage(tensor): prefix + name for name, tensor in state.items()}

    found = _best_match(module, places, state, where, isinstance(checkpoint, FolderCheckpoint))
    values: dict[int, Tensor] = {}
    for name, tensor in found.tensors.items():
        if id(tensor) not in values:
            values[id(tensor)] = value_for(
                places[name], tensor, *_dtype_and_device(module, name, places[name], dtype, device)
            )
            if checkpoint and _storage(tensor) in stored_names:
                checkpoint.release(stored_names[_storage(tensor)])
    buffers = _unstored_buffers(module, places, device)
    assign(module, {name: values[id(tensor)] for name, tensor in found.tensors.items()} | buffers)
    equip(module)
    if isinstance(checkpoint, FolderCheckpoint):
        origin_of(module).note_source(checkpoint.path)
    return module


def _choose_prefix(prefix: str | None, names: list[str], places: dict[str, Place], where: str) -> str:
    if prefix is None:
        foreign = [known for known in KNOWN_PREFIXES if not any(name.startswith(known) for name in places)]
        return next((known for known in foreign if any(name.startswith(known) for name in names)), "")
    if prefix and not any(name.startswith(prefix) for name in names):
        starts = sorted({name.partition(".")[0] for name in names})[:20]
        raise PackweightError(f"no name in {where} starts with {prefix!r}; they start with {', '.join(starts)}")
    return f"{prefix}." if any(name.startswith(f"{prefix}.") for name in names) else prefix


def _storage(tensor: Tensor) -> int:
    return (flatten(tensor.parts)[0][0] if isinstance(tensor, PackedTensor) else tensor).untyped_storage().data_ptr()


def _best_match(
    module: nn.Module, places: dict[str, Place], state: dict[str, Tensor], where: str, is_folder: bool
) -> Match:
    state = {
        name: tensor.dequantize() if isinstance(tensor, PackedTensor) and tensor.dim() < 2 else tensor
        for name, tensor in state.items()
    }
    best = match(module, places, state, is_folder)
    notes: list[str] = []
    if best.missing:
        for renamed in renamed_for_diffusers(module, state, notes):
            best = min(best, match(module, places, renamed, is_folder), key=Match.problem_count)
            if not best.problem_count():
                break
    if best.problem_count():
        raise PackweightError(
            "\n".join(
                [f"{where} does not fit this {type(module).__name__}, which is unchanged.", *best.report(), *notes[:1]]
            )
            + "\nSelect a part with prefix=, or rename the entries of packweight.load(source) and pass that dict."
        )
    return best


def _dtype_and_device(module: nn.Module, name: str, place: Place, dtype: Any, device: Any) -> tuple[Any, Any]:
    old = place.tensor
    if dtype is None or not old.is_floating_point():
        dtype = old.dtype
    elif stays_float32(module, name, dtype):
        dtype = torch.float32
    return dtype, device or ("cpu" if old.is_meta else old.device)


def _unstored_buffers(module: nn.Module, places: dict[str, Place], device: Any) -> dict[str, Tensor]:
    """Buffers that no checkpoint stores, such as rotary frequencies. Those left on the meta device are built again."""
    buffers = {name: value for name, value in module.named_buffers(remove_duplicate=False) if name not in places}
    if empty := [name for name, value in buffers.items() if value.is_meta]:
        rebuilt = _buffers_of_a_twin(module)
        if not rebuilt.keys() >= set(empty):
            raise PackweightError(
                f"the buffers {', '.join(empty)} are on the meta device, and checkpoints do not store them; "
                "build the module under accelerate.init_empty_weights(), which leaves buffers real"
            )
        buffers |= {name: rebuilt[name] for name in empty}
    return {name: value.to(device) for name, value in buffers.items()}


def _buffers_of_a_twin(module: Any) -> dict[str, Tensor]:
    """transformers and diffusers models can be built again from their config, here without their parameters."""
    is_transformers = hasattr(module, "base_model_prefix")
    build = partial(upstream.from_config, module) if is_transformers else getattr(module, "from_config", None)
    if build is None or not hasattr(module, "config"):
        return {}

    def leave_empty(owner: nn.Module, name: str, value: nn.Parameter) -> Any:
        return value if value.is_meta else nn.Parameter(value.to("meta"), value.requires_grad)

    with torch.device("cpu"), register_module_parameter_registration_hook(leave_empty):
        return dict(build(module.config).named_buffers(remove_duplicate=False))
