"""A GGUF file, or the shards of a split one, as one checkpoint."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.base import Checkpoint, TensorInfo
from packweight.checkpoints.gguf.header import MAX_DIMENSIONS, Entry, parse_header
from packweight.checkpoints.gguf.types import SCALED_TYPES
from packweight.checkpoints.mapping import drop_pages, map_file
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
ORIGINAL_SHAPE = "comfy.gguf.orig_shape."


class _Shard:
    """One mapped file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.data = map_file(path)
        except (OSError, ValueError) as error:
            raise PackweightError(f"{path} cannot be opened: {error}") from error
        self.header = parse_header(path, self.data)
        drop_pages(self.data, 0, self.header.data_start)

    def integer(self, key: str, default: int) -> int:
        value = self.header.metadata.get(key, default)
        if type(value) is not int:
            raise PackweightError(f"{self.path} is damaged: {key} is not an integer. Download it again")
        return value


class GGUFCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self._shards = shards = _open_shards(path)
        self.path = shards[0].path
        self.metadata = {key: value for shard in reversed(shards) for key, value in shard.header.metadata.items()}
        self._stored: dict[str, tuple[_Shard, Entry]] = {}
        for shard in shards:
            for name, entry in shard.header.entries.items():
                if self._stored.setdefault(name, (shard, entry))[0] is not shard:
                    raise PackweightError(f"{shard.path} repeats the tensor {name!r}; download the shards again")
        expected = shards[0].integer("split.tensors.count", len(self._stored))
        if len(shards) > 1 and expected != len(self._stored):
            raise PackweightError(
                f"the shards of {self.path} hold {len(self._stored)} tensors, not {expected}; download them again"
            )
        self._scales = {name: scale for name in self._stored if (scale := self._scale_of(name))}
        folded = set(self._scales.values())
        self.tensors = {name: self._describe(name) for name in self._stored if name not in folded}
        self._rotated = any(key.startswith("prism.hadamard.") for key in self.metadata)

    def read(self, name: str) -> "Tensor":
        if self._rotated:
            raise PackweightError(
                f"{self.path} holds rotated weights (prism.hadamard.*), which give wrong results without the "
                "runtime that they were made for; choose another quantization of this model"
            )
        if name not in self.tensors:
            raise PackweightError(f"{self.path} has no tensor {name!r}")
        scale = self._tensor(self._scales[name], (-1,)) if name in self._scales else None
        return self._tensor(name, self.tensors[name].shape, scale)

    def release(self, name: str) -> None:
        shard, entry = self._stored[name]
        drop_pages(shard.data, shard.header.data_start + entry.offset, entry.nbytes)

    def keys_to_save(self) -> dict[str, Any]:
        """Each key as the bytes of its type and value, so that a writer keeps the types that llama.cpp checks."""
        keys = dict(self.metadata)
        for shard in reversed(self._shards):
            if not shard.header.big_endian:
                keys |= {key: shard.data[span] for key, span in shard.header.key_spans.items()}
        return keys

    def _tensor(self, name: str, shape: tuple[int, ...], scale: "Tensor | None" = None) -> "Tensor":
        from packweight.checkpoints.gguf.tensors import map_tensor  # the first need of torch

        shard, entry = self._stored[name]
        try:
            return map_tensor(shard.data, shard.header, entry, shape, scale)
        except PackweightError as error:
            raise PackweightError(f"{shard.path}: the tensor {name!r} cannot be read: {error}") from error

    def _scale_of(self, name: str) -> str | None:
        weight, scale_name = self._stored[name][1], name.removesuffix("weight") + "scale"
        if weight.type not in SCALED_TYPES or not name.endswith(".weight") or scale_name not in self._stored:
            return None
        scale = self._stored[scale_name][1]
        experts = weight.shape[0] if len(weight.shape) == 3 else 1
        if scale.type != "f32" or math.prod(scale.shape) not in (1, experts):
            raise PackweightError(
                f"{self.path}: {scale_name!r} should hold one f32 value for each matrix of {name!r}, "
                f"not {scale.type} of shape {list(scale.shape)}. Convert the model again"
            )
        return scale_name

    def _describe(self, name: str) -> TensorInfo:
        entry = self._stored[name][1]
        shape = self.metadata.get(ORIGINAL_SHAPE + name, list(entry.shape))
        if not (
            isinstance(shape, list)
            and len(shape) <= MAX_DIMENSIONS
            and (tuple(shape) == entry.shape or all(type(size) is int and size > 0 for size in shape))
            and math.prod(shape) == math.prod(entry.shape)
        ):
            raise PackweightError(
                f"{self.path} is damaged: {ORIGINAL_SHAPE + name!r} does not fit the stored shape "
                f"{list(entry.shape)}. Convert the model again"
            )
        scale_bytes = self._stored[self._scales[name]][1].nbytes if name in self._scales else 0
        return TensorInfo(entry.type, tuple(map(int, shape)), entry.nbytes + scale_bytes)


def _open_shards(path: Path) -> list[_Shard]:
    given = _Shard(path)
    count = given.integer("split.count", 1)
    if count <= 1:
        return [given]
    name = SHARD_NAME.fullmatch(path.name)
    if not name or int(name["count"]) != count:
        raise PackweightError(
            f"{path} is one of {count} shards, which are found by their names: "
            f"call them NAME-00001-of-{count:05}.gguf and so on, in one folder"
        )
    shards = []
    for index in range(count):
        sibling = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}{name['suffix']}")
        if not sibling.is_file():
            raise PackweightError(f"the shard {sibling} is missing; download it into the folder of {path.name}")
        shard = given if sibling == path else _Shard(sibling)
        if (shard.integer("split.no", -1), shard.integer("split.count", 1)) != (index, count):
            raise PackweightError(f"{sibling} is not shard {index + 1} of {count}, despite its name; download it again")
        shards.append(shard)
    return shards
