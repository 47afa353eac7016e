"""A model's vision tower as an mmproj file, accepted only if that reads back to the same config."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.record import Values
from packweight.architectures.table import entry_for
from packweight.architectures.vision.record import Tower, file_names
from packweight.architectures.vision.table import tower_of_type
from packweight.checkpoints.folder.companions import PROCESSOR_TEMPLATE
from packweight.checkpoints.gguf.file_types import commonest_type, file_type_keys
from packweight.checkpoints.gguf.writing import PLAIN_TYPES, GGUFWriter, Tensors
from packweight.checkpoints.publishing import Output, finish_file
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.origin import origin_of
from packweight.models.vision import preprocessing
from packweight.models.vision.config import OWN_KEY, derive_config, token_ids
from packweight.models.vision.tensors import check_shapes, export_tensors, unpacked
from packweight.tensor import PackedTensor

# The settings that change nothing that a loaded model computes.
_IDLE = re.compile(
    r"initializer_range|attention_dropout|use_cache|max_position_embeddings|tie_word_embeddings|pad_token_id"
)
# llama.cpp looks these up, convolves with them or transposes them.
_NO_MATRIX = re.compile(r"patch_embd|position_embd")
# For these it takes a square ffn_down for a sign of an early file, and swaps it with ffn_up.
_ONCE_SWAPPED = ("idefics3", "gemma3", "qwen2.5vl_merger")


class UnstatedTowerError(PackweightError):
    """Says why no mmproj file can hold a tower. The language model's file is of use without one."""


class TowerWriter:
    """Plans the file at once, from tensors that may lack values. `text` is the language model's config, alone.

    With `dtype`, the matrices take that type. Otherwise they keep theirs.
    """

    def __init__(
        self,
        model: Any,
        planned: Mapping[str, Tensor],
        text: Any,
        text_keys: Values,
        tokenizer: Any,
        dtype: torch.dtype | None,
    ) -> None:
        self._dtype = dtype
        tower = tower_of_type(model.config.model_type)
        if tower is None or tower.text != entry_for(text).name:
            raise UnstatedTowerError("their form in an mmproj file is not known")
        self._tower, self._config, table = tower, model.config, tower.names(model.config)
        self.names = {name for name in planned if file_names(table, name)}
        self._held: dict[str, Tensor] = {}
        self._planned = list(self._exported({name: planned[name].to("meta") for name in planned if name in self.names}))
        try:
            _check_sections(model.config, text_keys)
            self._keys = self._checked_keys(origin_of(model), text, tokenizer)
        except Exception as error:  # configs and processors reject values with errors of many kinds
            raise UnstatedTowerError(f"an mmproj file cannot state the tower: {error!s:.300}") from error

    def open(self, output: Output) -> None:
        self._output, self._writer = output, GGUFWriter(output, self._keys, self._planned)
        output.check_room(sum(tensor.nbytes for _, tensor in self._planned))

    def size(self) -> int:
        return self._writer.size_beside(self._planned)

    def setting_aside(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The tensors of the language model. Those of the tower, which are few or mapped, wait for `write`."""
        for name, tensor in tensors:
            if name in self.names:
                self._held[name] = tensor
            else:
                yield name, tensor
            del tensor

    def write(self) -> None:
        self._writer.write(self._exported(self._held))
        finish_file(self._output.draft, like=None)

    def _exported(self, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in export_tensors(self._tower, self._config, state):
            is_transposed = (name, 1) == self._tower.output
            if tensor.dim() != 2 or is_transposed or _NO_MATRIX.search(name):
                tensor = unpacked(tensor).float()
            elif self._dtype:
                tensor = unpacked(tensor).to(self._dtype)
                if not tensor.is_meta and tensor.isinf().any():
                    raise PackweightError(f"the values of {name} overflow {self._dtype}; use bf16")
            yield name, tensor

    def _checked_keys(self, origin: Any, text: Any, tokenizer: Any) -> Values:
        tower, config = self._tower, self._config
        shapes = {name: tuple(tensor.shape) for name, tensor in self._planned}
        bare = Header("clip", {}, shapes, lambda name: torch.empty(0))
        settings = preprocessing.stored_image_settings(origin.files)
        images = preprocessing.image_processor(tower, settings or tower.preprocessing(bare, config)["image_processor"])
        keys = {
            "has_vision_encoder": True,
            "projector_type": tower.projector,
            "vision.projection_dim": text.hidden_size,
        }
        keys |= tower.write(config, images) | preprocessing.statistics_keys(images)
        header = bare.with_keys(keys)
        inner, width = shapes["v.blk.0.ffn_up.weight"]
        if inner == width and tower.projector in _ONCE_SWAPPED:
            raise PackweightError("llama.cpp misreads a tower whose intermediate_size is its hidden_size")

        ids = {name: getattr(config, name) for name in tower.token_ids}
        own: Values = {"vision_config": {name: getattr(config.vision_config, name) for name in tower.own_settings}}
        if (tokenizer := tokenizer or origin.tokenizer()) is None:
            own["token_ids"] = ids
        else:
            _check_image_token(tower, ids, tokenizer)
        read = derive_config(header, tower, text, ids, own)
        _compare(config, read, tower.read(header, text).get("text_config", {}))
        check_shapes(header, tower, read, build_skeleton(read).state_dict())

        stated = preprocessing.derive_settings(header, tower, read, {})["image_processor"]
        own["image_processor"] = preprocessing.differences(images, preprocessing.image_processor(tower, stated))
        template = json.loads(origin.files.get(PROCESSOR_TEMPLATE, b"{}")).get("chat_template")
        own["chat_template"] = None if template == getattr(tokenizer, "chat_template", None) else template
        own = {name: value for name, value in own.items() if value}
        types = commonest_type(
            (tensor.format if isinstance(tensor, PackedTensor) else PLAIN_TYPES.get(tensor.dtype, ""), tensor.shape)
            for _, tensor in self._planned
        )
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            **file_type_keys(types),
            **{f"clip.{key}": value for key, value in keys.items()},
            **({OWN_KEY: json.dumps(own)} if own else {}),
        }


def _check_sections(config: Any, text_keys: Values) -> None:
    """For text alone any sections will do, so the language model's file may state others."""
    sections = config.get_text_config().rope_parameters.get("mrope_section")
    stated = next((value for key, value in text_keys.items() if key.endswith(".rope.dimension_sections")), None)
    if sections and stated and list(sections) != stated[:3]:
        raise PackweightError(f"mrope_section={sections}")


def _check_image_token(tower: Tower, ids: Mapping[str, int], tokenizer: Any) -> None:
    name, token = next(iter(tower.token_ids.items()))
    if (found := token_ids(tower, tokenizer.get_vocab(), len(tokenizer))[name]) != ids[name]:
        raise PackweightError(f"{name}={ids[name]}, as the tokenizer has {found} for {token}")


def _compare(config: Any, read: Any, text_changes: Values) -> None:
    general = {field.name for field in dataclasses.fields(transformers.PretrainedConfig)}

    def declared(config: Any) -> list[str]:
        names = (field.name for field in dataclasses.fields(config))
        return [name for name in names if not (name in general or name.endswith("_config") or _IDLE.fullmatch(name))]

    for ours, theirs, names in (
        (config, read, declared(read)),
        (config.vision_config, read.vision_config, declared(read.vision_config)),
        (config.text_config, read.text_config, text_changes),
    ):
        for name in names:
            value, other = getattr(ours, name, None), getattr(theirs, name)
            if json.loads(json.dumps(value)) != json.loads(json.dumps(other)):  # which makes lists of tuples
                raise PackweightError(f"llama.cpp would take {other!r:.80} for {name}={value!r:.80}")
