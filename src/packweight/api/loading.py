"""From a checkpoint of any kind to a model whose weights stay packed."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, cast

import torch
from torch import Tensor, nn

from packweight.checkpoints.mmproj import Mmproj, locate_mmproj
from packweight.checkpoints.source import HUB_OPTIONS, HubOptions, Source, open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.integrations.adoption import adopt
from packweight.models import load_into as any_module
from packweight.models.device_map import DeviceMap, MaxMemory, main_device, spread, spreads
from packweight.models.placement import Device, resolve_device, resolve_dtype
from packweight.models.training import freeze_if_unquantized

Module = TypeVar("Module", bound=nn.Module)

# What users of transformers' own `from_pretrained` will type, and what to do instead.
_FOREIGN_OPTIONS = {
    "gguf_file": 'name the file in the source, as in "owner/repo:FILE.gguf" or "folder/FILE.gguf"',
    "trust_remote_code": "leave it out, since a checkpoint's code is never run",
    "low_cpu_mem_usage": "leave it out, since weights are always loaded one at a time",
    **dict.fromkeys(
        ("load_in_4bit", "load_in_8bit", "quantization_config"),
        'a quantized checkpoint needs none, and format="nf4" packs a dense one',
    ),
}


@on_cpu()
def from_pretrained(
    source: Source,
    dtype: torch.dtype | str | None = None,
    device: Device = "cpu",
    *,
    format: str | None = None,
    bits: float | None = None,
    adapter: str | os.PathLike[str] | None = None,
    mmproj: Mmproj = None,
    config: Any = None,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    tp_plan: str | Mapping[str, str] | None = None,
    device_mesh: Any = None,
    **options: Any,
) -> Any:
    """The stock transformers model of a checkpoint, in eval mode, with its weights packed.

    Args:
        source: A GGUF file, a folder, a Hub id, or one with a tag, such as "owner/repo:Q4_K_M".
        dtype: The type to compute in. By default it is float32 on the CPU, and a 16-bit type on a GPU.
        device: Where the model goes.
        format: Quantizes while loading, one tensor at a time and without calibration, such as to "q4_k_m" or "nf4".
        bits: The average size of a weight, for the formats "gguf", "higgs" and "exl2".
        adapter: A LoRA to put on the model: a peft folder, a Hub id or a GGUF file.
        mmproj: Gives a GGUF model its vision tower: an mmproj file, or a folder or Hub id that has one. True looks
            for it in the model's file, folder or repository.
        config: Replaces the checkpoint's own: a transformers config, a dict, or a folder or Hub id that has one.
        device_map: Spreads whole layers over the devices of one process, within `max_memory`.
        max_memory: The bytes that `device_map="auto"` may use on each device.
        tp_plan: Splits each layer among the processes of `device_mesh`, or among all that torchrun started.
        device_mesh: The ranks for `tp_plan`.
        options: The Hub's (`revision`, `token`, ...), `attn_implementation`, `experts_implementation`, and attributes
            of the config to set. With other `architectures`, the model gets that class's head, untrained.

    Example:
        >>> model = pw.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", format="nf4")
    """
    from packweight.models.pretrained import open_model  # it imports transformers, which `load_into` does without

    if name := next((name for name in options if name in _FOREIGN_OPTIONS), None):
        raise PackweightError(f"packweight.from_pretrained takes no {name}=; {_FOREIGN_OPTIONS[name]}")
    if bits is not None and format is None:
        raise PackweightError('bits= needs a format to spend them on, such as format="exl2"')
    if device_map is not None and (tp_plan is not None or str(device) != "cpu"):
        raise PackweightError("device_map says where each layer goes, so it is given without device and tp_plan")
    if max_memory is not None and not (isinstance(device_map, str) and spreads(device_map)):
        raise PackweightError('max_memory limits device_map="auto"; give that too, or leave it out')
    if device_map is not None:
        device = main_device(device_map, max_memory) if spreads(device_map) else cast(Device, device_map)
    split = None
    if tp_plan is not None or device_mesh is not None:
        split, device = _splitting(tp_plan, device_mesh, device)
    # Checked before any download. torch_dtype is transformers' older name.
    dtype = resolve_dtype(options.pop("torch_dtype", dtype), resolve_device(device))
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}

    def open_stored() -> Any:
        checkpoint = open_checkpoint(source, **hub)
        stored = open_model(checkpoint, config, locate_mmproj(source, checkpoint.path, mmproj, **hub), **hub)
        if mmproj and getattr(stored.config, "vision_config", None) is None:
            raise PackweightError(
                f"{os.fspath(source)} holds a {stored.config.model_type} model, which takes no images"
            )
        return stored

    stored, tensors = _quantizing(open_stored, format, bits) if format else (open_stored(), None)
    is_spread = device_map is not None and spreads(device_map)
    model = adopt(stored.build(dtype, "cpu" if is_spread else device, tensors, split, **options))
    freeze_if_unquantized(model)
    if adapter is not None:
        from packweight.models.adapter_loading import load_adapter

        # The others say where the base lies in its repository.
        load_adapter(model, os.fspath(adapter), **{k: v for k, v in hub.items() if k not in ("revision", "subfolder")})
    return spread(model, cast(DeviceMap, device_map), max_memory) if is_spread else model


def _quantizing(open_stored: Callable[[], Any], format: str, bits: float | None) -> tuple[Any, Any]:
    """The stored model, and its tensors as they are to be held."""
    from packweight.quantizer.on_load import quantized_tensors
    from packweight.quantizer.recipes import parse_recipe
    from packweight.quantizer.sources import ModelSource

    recipe = parse_recipe(format, bits)
    stored = open_stored()
    return stored, quantized_tensors(ModelSource(stored.checkpoint, stored), recipe)


def _splitting(plan: Any, mesh: Any, device: Device) -> tuple[Callable[[Any], Any], str]:
    """What makes a model's Splitter, and this rank's device. Imported late, since DTensor is slow to import."""
    from packweight.models.parallel.plan import check_plan
    from packweight.models.parallel.splitter import Splitter, find_mesh

    check_plan(plan)
    mesh = find_mesh(mesh, resolve_device(device))
    return functools.partial(Splitter, plan, mesh), mesh.device_type


def load_into(
    module: Module,
    source: Source | Mapping[str, Tensor],
    *,
    prefix: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    **hub: Unpack[HubOptions],
) -> Module:
    """Replaces every parameter and stored buffer of a module, and returns it. If it fails, nothing has changed.

    Args:
        module: Any module, which may be on the meta device.
        source: A checkpoint as for `from_pretrained`, or a dict of tensors.
        prefix: Only the names that start with it are used, without it.
        dtype: By default, each tensor takes the dtype of the one that it replaces.
        device: By default, each tensor goes where the one that it replaces is, or to the CPU for meta.
        hub: The Hub's options.

    Example:
        >>> transformer = pw.load_into(FluxTransformer2DModel.from_config(config), "flux.gguf")
    """
    return adopt(any_module.load_into(module, source, prefix=prefix, dtype=dtype, device=device, **hub))
