"""From a checkpoint of any kind to a stock transformers model whose weights stay packed."""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.paths import user_path
from packweight.checkpoints.source import HUB_OPTIONS, Source, open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.models.assemble import MisfitError, State, build_model, build_skeleton
from packweight.models.device_map import DeviceMap, MaxMemory, main_device, spread, spreads
from packweight.models.folder.config import read_generation_config
from packweight.models.folder.reading import read_model
from packweight.models.gguf.config import read_config
from packweight.models.gguf.generation import read_generation_config as read_gguf_generation
from packweight.models.gguf.weights import read_weights
from packweight.models.origin import Origin, read_origin, vocabulary_size
from packweight.models.placement import Device, resolve_device, resolve_dtype

_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")
# What users of transformers' own `from_pretrained` will type, and what to do instead.
_FOREIGN_OPTIONS = {
    "gguf_file": 'name the file in the source, as in "owner/repo:FILE.gguf" or "folder/FILE.gguf"',
    "trust_remote_code": "leave it out, since a checkpoint's code is never run",
    "low_cpu_mem_usage": "leave it out, since weights are always loaded one at a time",
    **dict.fromkeys(
        ("load_in_4bit", "load_in_8bit", "quantization_config"),
        'a quantized checkpoint needs none, and pw.quantize_model(model, "nf4") packs a dense one',
    ),
}


@on_cpu()
def from_pretrained(
    source: Source,
    dtype: torch.dtype | str | None = None,
    device: Device = "cpu",
    *,
    config: Any = None,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    tp_plan: str | Mapping[str, str] | None = None,
    device_mesh: Any = None,
    **options: Any,
) -> Any:
    """The transformers model of a GGUF file, a folder or a Hub id, in eval mode, with its weights packed.

    `dtype` is the type to compute in: by default float32 on the CPU and a 16-bit type on a GPU. `config` (a
    transformers config, a dict, or a folder or Hub id that has one) replaces the checkpoint's own. Other options are
    the Hub's (`revision`, `token`, ...), `attn_implementation`, and attributes of the config to set.

    `device_map` and `max_memory` spread whole layers over the devices of one process. `tp_plan` splits each layer among
    the processes of `device_mesh`, or among all that torchrun started.
    """
    if name := next((name for name in options if name in _FOREIGN_OPTIONS), None):
        raise PackweightError(f"packweight.from_pretrained takes no {name}=; {_FOREIGN_OPTIONS[name]}")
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
    stored = open_model(source, config, **hub)
    if device_map is not None and spreads(device_map):
        return spread(stored.build(dtype, "cpu", **options), device_map, max_memory)
    return stored.build(dtype, device, split=split, **options)


def _splitting(plan: Any, mesh: Any, device: Device) -> tuple[Callable[[Any], Any], str]:
    """What makes a model's Splitter, and this rank's device. Imported late, since DTensor is slow to import."""
    from packweight.models.parallel.plan import check_plan
    from packweight.models.parallel.splitter import Splitter, find_mesh

    check_plan(plan)
    mesh = find_mesh(mesh, resolve_device(device))
    return functools.partial(Splitter, plan, mesh), mesh.device_type


@dataclass
class StoredModel:
    """A model that is yet to be built, for those who change or write its tensors on the way."""

    checkpoint: Checkpoint
    config: Any
    # Gives (the model's name, untiled tensor). Asking for the next releases the file's pages behind the last.
    tensors: Callable[[], Iterator[tuple[str, Tensor]]]

    def skeleton(self) -> Any:
        """The model on the meta device, with all that a loaded one knows of its source."""
        return self._finish(build_skeleton(copy.deepcopy(self.config)), self.config)

    def build(
        self,
        dtype: torch.dtype | str | None,
        device: Device,
        tensors: State | None = None,
        split: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        """The model, from `tensors` if they are given and otherwise from the stored ones."""
        stored_config = copy.deepcopy(self.config)
        for name in [name for name in options if name not in _MODEL_OPTIONS]:
            _set_option(self.config, name, options.pop(name))
        self.config.name_or_path = str(self.checkpoint.path)
        try:
            state = self.tensors() if tensors is None else tensors
            model = build_model(self.config, state, dtype, device, split, **options)
        except MisfitError as error:
            raise PackweightError(f"{self.checkpoint.path}: {error}") from error
        return self._finish(model, stored_config)

    def _finish(self, model: Any, stored_config: Any) -> Any:
        checkpoint = self.checkpoint
        if isinstance(checkpoint, FolderCheckpoint):
            origin = read_origin(checkpoint.path)
            generation = read_generation_config(checkpoint) if model.can_generate() else None
        else:
            model.gguf_keys = cast(GGUFCheckpoint, checkpoint).keys_to_save()
            # Saving tells by this what has changed since, even if the file is gone by then.
            model._gguf_origin = checkpoint.metadata.get("general.architecture"), stored_config
            origin = Origin(checkpoint.path.absolute(), gguf_keys=model.gguf_keys)
            generation = read_gguf_generation(checkpoint, model.config) if model.can_generate() else None
        if generation is not None:
            model.generation_config, origin.generation = generation, generation.to_dict()
        origin.vocabulary_size = vocabulary_size(model.config)
        origin.attach(model)
        return model


def _set_option(config: Any, name: str, value: Any) -> None:
    if not hasattr(config, name):
        raise PackweightError(
            f"unknown option {name!r}; the options are config, device_map, max_memory, tp_plan, device_mesh, "
            f"{', '.join(HUB_OPTIONS + _MODEL_OPTIONS)} and the attributes of {type(config).__name__}"
        )
    try:
        setattr(config, name, value)
    except Exception as error:  # configs reject values with errors of many kinds
        raise PackweightError(f"a {type(config).__name__} cannot have {name}={value!r:.80}: {error!s:.300}") from error


def open_model(source: Source | Checkpoint, config: Any = None, **hub: Any) -> StoredModel:
    given = None if config is None else _as_config(config, hub)
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source, **hub)
    if not isinstance(checkpoint, FolderCheckpoint):
        config, entry = read_config(checkpoint, given)
        return StoredModel(checkpoint, config, functools.partial(read_weights, checkpoint, entry, config))
    config, tensors = read_model(checkpoint, given)
    unread = [tensors]
    return StoredModel(checkpoint, config, lambda: unread.pop() if unread else read_model(checkpoint, given)[1])


def _as_config(config: Any, hub: dict[str, Any]) -> Any:
    if isinstance(config, transformers.PretrainedConfig):
        return copy.deepcopy(config)
    try:
        if isinstance(config, str | os.PathLike):
            access = {name: hub[name] for name in ("token", "cache_dir", "local_files_only") if name in hub}
            return transformers.AutoConfig.from_pretrained(
                user_path(config).as_posix(), trust_remote_code=False, **access
            )
        return transformers.AutoConfig.for_model(**copy.deepcopy(config))
    except Exception as error:  # configs reject values with errors of many kinds
        raise PackweightError(
            "config= takes a transformers config, a dict with a model_type, or a folder or Hub id that has a "
            f"config.json: {error!s:.300}"
        ) from error
