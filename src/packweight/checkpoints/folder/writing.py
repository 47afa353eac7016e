"""Writes a folder one tensor at a time, holding none of them in memory."""

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from packweight.checkpoints.folder import own
from packweight.checkpoints.folder.base import Scheme
from packweight.checkpoints.folder.companions import holds_model_config
from packweight.checkpoints.folder.files import read_json
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, SCHEMES
from packweight.checkpoints.folder.shard_writer import ShardWriter, header_bytes, header_room
from packweight.checkpoints.folder.shards import INDEX_SUFFIX
from packweight.checkpoints.writer import require_values, saving_tensor
from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.formats.planar import FLOAT_TYPES
from packweight.tensor import PackedTensor
from packweight.tensor.parts import arrange

SHARD_BYTES = 4 << 30
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization_bit", "quantization_embeddings")
_FOREIGN_METHODS = ("chatglm", "exl2", own.METHOD)  # transformers opens these only through our quantizer


@dataclass(frozen=True)
class Storage:
    # A layer that its ecosystem cannot hold is stored in a form of our own, and not dense with a warning.
    extended: bool = False
    own_layout: bool = False  # for all packed weights
    reopens: bool = False  # transformers has to open the folder, if only through our quantizer
    shard_bytes: int = 0  # 0 for SHARD_BYTES


class FolderWriter:
    """Fills the draft of `output`: `add` each tensor, and then `finish`. `names` tells about how many will come.

    `config` becomes config.json, with its quantization keys set to match the tensors. Without one, the folder keeps
    the config that it has.
    """

    def __init__(
        self, output: FolderOutput, names: Iterable[str], config: Mapping[str, Any] | None, storage: Storage
    ) -> None:
        self.path, self.folder, self._storage = output.path, output.draft, storage
        self.header_room = header_room(names)
        if config is None:
            config = read_json(output.target / "config.json")
            output.edited |= {"config.json"} if holds_model_config(output.target) else set()
        self.config = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
        if isinstance(text := self.config.get("text_config"), Mapping):
            self.config["text_config"] = {key: value for key, value in text.items() if key not in _QUANTIZATION_KEYS}
        self.biased: set[str] = set()  # the layers with a bias, which the caller knows ahead of the tensors
        # A caller with a model may list, by the names that its runtime gives them, the layers that stay dense.
        self.dense_layers: list[str] | None = None
        self.is_ours_alone = storage.own_layout  # the ecosystem's runtime cannot read some tensors
        self._obstacles: dict[str, str] = {}
        self._scheme: Scheme | None = own.OwnScheme(self.config) if storage.own_layout else None
        self._shards: list[ShardWriter] = []
        self._biases: dict[str, Tensor] = {}
        self.packed: set[str] = set()
        self._dense: list[str] = []
        self._keys: set[str] = set()

    def add(self, name: str, tensor: Tensor, obstacle: str | None = None) -> None:
        """A packed weight is stored as [..., out, in], even if it is held transposed."""
        with saving_tensor(self.path, name, tensor):
            require_values(tensor)
            self._add(name, tensor, obstacle)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """All of them, where they are at hand together."""
        self.biased = {name.removesuffix(".bias") for name in map(str, tensors) if name.endswith(".bias")}
        for name, tensor in tensors.items():
            self.add(name, tensor)
        self.finish()

    def note_obstacle(self, layer: str, obstacle: str) -> None:
        """For the warning that a packed layer is stored dense."""
        self._obstacles[layer] = obstacle

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def _add(self, name: str, tensor: Tensor, obstacle: str | None) -> None:
        tensor = plain_floats(tensor.detach()).cpu()
        if isinstance(tensor, PackedTensor):
            self._add_packed(name, tensor, obstacle)
        elif name.endswith(".bias"):  # its layer may yet turn out to be padded
            self._biases[name] = tensor.clone()
        else:
            if tensor.dim() == 2 and name.endswith(".weight"):
                self._dense.append(name.removesuffix(".weight"))
            self._store({name: tensor})

    def _add_packed(self, name: str, tensor: PackedTensor, obstacle: str | None) -> None:
        scheme, layer = self._scheme_for(tensor), name.removesuffix(".weight")
        weight: Any = tensor.mT if tensor.transposed and not scheme.holds_any_tensor else tensor
        weight = weight.with_parts([arrange(part, tiled=False) for part in weight.parts])
        obstacle = obstacle or scheme.obstacle(name, weight, layer in self.biased)
        if obstacle and not self._storage.extended:
            self.note_obstacle(layer, obstacle)
            self._add(name, tensor.dequantize(), None)
        else:
            self.packed.add(layer)
            self.is_ours_alone |= bool(obstacle)
            self._store((scheme.write_extended if obstacle else scheme.write)(name, weight))

    def _scheme_for(self, weight: PackedTensor) -> Scheme:
        for part in () if self._storage.own_layout else weight.parts:
            format = part.layout.format
            if format not in SCHEME_OF_FORMAT:
                raise PackweightError(
                    f"{format} is a GGUF type; save a model with only such types to a .gguf file, "
                    "or to a folder for packweight alone with its `save_pretrained`"
                )
            wanted = SCHEMES[SCHEME_OF_FORMAT[format]]
            self._scheme = self._scheme or wanted(self.config)
            if not isinstance(self._scheme, wanted):
                raise PackweightError(
                    f"it is {format} ({wanted.title}), but other weights are in a format of {self._scheme.title}, "
                    "and a folder has one layout; quantize the model to the formats of one of them"
                )
        assert self._scheme is not None
        return self._scheme

    def _store(self, tensors: Mapping[str, Tensor]) -> None:
        """The tensors of one layer stay in one shard."""
        for key in tensors:
            if key in self._keys or key == "__metadata__":
                raise PackweightError(f"the name {key!r} is taken; rename the tensor")
            self._keys.add(key)
        size, room = sum(tensor.nbytes for tensor in tensors.values()), header_bytes(tensors)
        largest = self._storage.shard_bytes or SHARD_BYTES
        if not self._shards or self._shards[-1].size + size > largest or self._shards[-1].room < room:
            self._shards.append(ShardWriter(self.folder / f"{len(self._shards)}.part", max(self.header_room, room)))
        self._shards[-1].append(tensors)

    @on_cpu()
    def finish(self) -> None:
        scheme = self._scheme
        for name, bias in self._biases.items():
            of_packed_layer = name.removesuffix(".bias") in self.packed
            self._store({name: scheme.write_bias(bias) if scheme and of_packed_layer else bias})
        if not self._shards:
            raise PackweightError(f"there are no tensors to save in {self.path}")
        stem = (scheme if scheme and not self._storage.reopens else Scheme).file_stem
        stem = "diffusion_pytorch_model" if "_class_name" in self.config else stem
        count = len(self._shards)
        files: dict[str, str] = {}
        for number, shard in enumerate(self._shards, 1):
            name = f"{stem}-{number:05}-of-{count:05}.safetensors" if count > 1 else f"{stem}.safetensors"
            shard.close()
            shard.file.rename(self.folder / name)
            files |= dict.fromkeys(shard.keys, name)
        if count > 1:
            index = {"metadata": {"total_size": sum(shard.size for shard in self._shards)}, "weight_map": files}
            self.write_json(f"{stem}.safetensors{INDEX_SUFFIX}", index)
        dense_layers = self._dense if self.dense_layers is None else self.dense_layers
        entries = scheme.config_entries(dense_layers) if scheme and self.packed else {}
        if self.is_ours_alone and self.packed:
            # With these keys, transformers would pick bitsandbytes whatever the method.
            settings = {k: v for k, v in entries.get("quantization_config", {}).items() if not k.startswith("load_in_")}
            entries["quantization_config"] = settings | {"quant_method": own.METHOD, "version": own.VERSION}
        self.config.pop("transformers_weights", None)  # it names the source's file
        if (
            "model_type" in self.config
            and entries.get("quantization_config", {}).get("quant_method") in _FOREIGN_METHODS
        ):
            entries["transformers_weights"] = own.NOTICE
        self.write_json("config.json", self.config | entries)
        if scheme and self._obstacles:
            self._warn_of_obstacles(scheme)

    def _warn_of_obstacles(self, scheme: Scheme) -> None:
        examples = {reason: layer for layer, reason in reversed(self._obstacles.items())}
        reasons = "; ".join(f"{layer}: {reason}" for reason, layer in reversed(examples.items()))
        extends = type(scheme).write_extended is not Scheme.write_extended
        warnings.warn(
            f"{self.path} holds {len(self._obstacles)} layers dense, because {scheme.title}'s layout cannot hold them "
            f"packed ({reasons}); "
            + ("`extended=True` keeps them packed, for packweight alone" if extends else "nf4 has no such limits"),
            stacklevel=2,
        )


def plain_floats(tensor: Tensor) -> Tensor:
    """A model holds 16-bit weights packed when it computes in another dtype. They are saved as they came."""
    if isinstance(tensor, PackedTensor) and tensor.format in FLOAT_TYPES:
        return tensor.dequantize(FLOAT_TYPES[tensor.format])
    return tensor
