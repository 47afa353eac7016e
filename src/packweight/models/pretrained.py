"""From a checkpoint of any kind to a stock transformers model whose weights stay packed."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from packweight.architectures.matrices import EMBEDDING
from packweight.architectures.records.qwen_vl import ALONE
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.paths import user_path
from packweight.checkpoints.source import HUB_OPTIONS, Source, open_checkpoint
from packweight.errors import PackweightError
from packweight.models.assemble import MisfitError, build_model, build_skeleton
from packweight.models.configs import model_class
from packweight.models.embedding.embedder import offer_embed
from packweight.models.embedding.gguf_keys import read_modules
from packweight.models.folder.config import read_generation_config
from packweight.models.folder.reading import read_model
from packweight.models.gguf.config import read_config
from packweight.models.gguf.generation import read_generation_config as read_gguf_generation
from packweight.models.gguf.language_config import alone
from packweight.models.gguf.weights import read_weights
from packweight.models.heads import with_new_head
from packweight.models.origin import Origin, read_origin, vocabulary_size
from packweight.models.placement import Device
from packweight.models.vision.reading import StoredTower

_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")


@dataclass
class StoredModel:
    """A model that is yet to be built, for those who change or write its tensors on the way."""

    checkpoint: Checkpoint
    config: Any
    # Gives (the model's name, untiled tensor). Asking for the next releases the file's pages behind the last.
    tensors: Callable[[], Iterator[tuple[str, Tensor]]]
    tower: StoredTower | None = None  # if `checkpoint` gives only the language model

    def skeleton(self) -> Any:
        """The model on the meta device, with all that a loaded one knows of its source."""
        return self._finish(build_skeleton(copy.deepcopy(self.config)), self.config)

    def build(
        self,
        dtype: torch.dtype | str | None,
        device: Device,
        tensors: Iterable[tuple[str, Tensor]] | None = None,
        split: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        """The model, from `tensors` if they are given and otherwise from the stored ones."""
        stored_config, has_new_head = copy.deepcopy(self.config), "architectures" in options
        for name in [name for name in options if name not in _MODEL_OPTIONS]:
            _set_option(self.config, name, options.pop(name))
        self.config.name_or_path = str(self.checkpoint.path)
        try:
            state = self.tensors() if tensors is None else tensors
            state = with_new_head(state, stored_config, self.config) if has_new_head else state
            model = build_model(self.config, state, dtype, device, split, **options)
        except MisfitError as error:
            raise PackweightError(f"{self.checkpoint.path}: {error}") from error
        self._finish(model, stored_config)
        if type(model) is not model_class(stored_config):  # a GGUF file's keys describe the old one
            vars(model).pop("gguf_keys", None)
        return model

    def _finish(self, model: Any, stored_config: Any) -> Any:
        checkpoint = self.checkpoint
        if isinstance(checkpoint, FolderCheckpoint):
            origin = read_origin(checkpoint.path)
            generation = read_generation_config(checkpoint) if model.can_generate() else None
        else:
            model.gguf_keys = cast(GGUFCheckpoint, checkpoint).keys_to_save()
            # Saving tells by this what has changed since, even if the file is gone by then.
            stated = self.tower.text_config if self.tower else stored_config
            model._packweight_gguf_origin = checkpoint.metadata.get("general.architecture"), stated
            origin = Origin(checkpoint.path.absolute(), read_modules(checkpoint, model.config), model.gguf_keys)
            if self.tower:
                origin.mmproj, origin.files = self.tower.checkpoint.path.absolute(), dict(self.tower.files)
            generation = read_gguf_generation(checkpoint, model.config) if model.can_generate() else None
        if generation is not None:
            model.generation_config, origin.generation = generation, generation.to_dict()
        origin.vocabulary_size = vocabulary_size(model.config)
        origin.attach(model)
        offer_embed(model)
        return model


def _set_option(config: Any, name: str, value: Any) -> None:
    if not hasattr(config, name):
        raise PackweightError(
            f"unknown option {name!r}; the options are format, bits, adapter, mmproj, config, device_map, max_memory, "
            f"tp_plan, device_mesh, {', '.join(HUB_OPTIONS + _MODEL_OPTIONS)} and the attributes of "
            f"{type(config).__name__}"
        )
    try:
        setattr(config, name, value)
    except Exception as error:  # configs reject values with errors of many kinds
        raise PackweightError(f"a {type(config).__name__} cannot have {name}={value!r:.80}: {error!s:.300}") from error


def open_model(source: Source | Checkpoint, config: Any = None, mmproj: Path | None = None, **hub: Any) -> StoredModel:
    """`mmproj` is the file with the vision tower of a language model in llama.cpp's form."""
    given = None if config is None else _as_config(config, hub)
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source, **hub)
    if not isinstance(checkpoint, FolderCheckpoint):
        return _open_gguf(checkpoint, given, mmproj)
    config, tensors = read_model(checkpoint, given)
    unread = [tensors]
    return StoredModel(checkpoint, config, lambda: unread.pop() if unread else read_model(checkpoint, given)[1])


def _open_gguf(checkpoint: Checkpoint, given: Any, mmproj: Path | None) -> StoredModel:
    if checkpoint.metadata.get("general.architecture") == "clip" and given is None:
        raise PackweightError(f"{checkpoint.path} is a vision tower; load its language model, and give this as mmproj=")
    if given is not None and given.get_text_config().model_type in ALONE and EMBEDDING in checkpoint.tensors:
        given = alone(given)
    config, entry = read_config(checkpoint, given)
    text = functools.partial(read_weights, checkpoint, entry, config)
    if mmproj is None or entry is None:
        return StoredModel(checkpoint, config, text)
    tower = StoredTower(checkpoint if mmproj == checkpoint.path else GGUFCheckpoint(mmproj), checkpoint, entry, config)
    return StoredModel(checkpoint, tower.config, lambda: tower.with_text(text()), tower)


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
