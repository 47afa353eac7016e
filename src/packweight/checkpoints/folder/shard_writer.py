"""Writes one safetensors file, a tensor at a time. The library wants all tensors at once.

The header precedes the data, so room is left for it. The format allows spaces after its JSON.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from packweight.checkpoints.folder.files import short_name
from packweight.checkpoints.writer import write_values
from packweight.errors import PackweightError

_ALIGNMENT = 8
_OPENING = '{"__metadata__":{"format":"pt"}'
_FARTHEST = 10**12
# A packed layer is up to six tensors, each with a suffix to its name and a description.
_FIELDS, _ENTRY_BYTES = 6, 110
_LARGEST_HEADER = 1 << 23


def header_room(names: Iterable[str]) -> int:
    """Enough for these tensors, packed or not. A shard whose room runs out is followed by another."""
    return min(sum(_FIELDS * (len(str(name)) + _ENTRY_BYTES) for name in names), _LARGEST_HEADER)


def header_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(len(_entry(key, tensor, _FARTHEST)) for key, tensor in tensors.items())


class ShardWriter:
    def __init__(self, file: Path, room: int) -> None:
        self.file, self.room = file, room
        self.keys: list[str] = []
        self.size = 0
        self._header = [_OPENING]
        self._header_size = -(-(len(_OPENING) + room + 1) // _ALIGNMENT) * _ALIGNMENT
        self._written = 0
        self._odd: dict[str, Tensor] = {}
        file.write_bytes(self._header_size.to_bytes(8, "little") + bytes(self._header_size))

    def append(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            if short_name(tensor.dtype) is None or tensor.layout != torch.strided:
                raise PackweightError(f"safetensors cannot hold a {tensor.layout} tensor of {tensor.dtype}; convert it")
            if tensor.nbytes % _ALIGNMENT:  # it would misalign all that follow, so it waits for the end
                self._odd[key] = tensor.clone()
            else:
                self._write(key, tensor)
            self.keys.append(key)
            self.size += tensor.nbytes
        self.room -= header_bytes(tensors)

    def close(self) -> None:
        for key in sorted(self._odd, key=lambda key: -self._odd[key].itemsize):
            self._write(key, self._odd.pop(key))
        with self.file.open("rb+") as stream:
            stream.seek(8)
            stream.write("".join([*self._header, "}"]).encode().ljust(self._header_size))

    def _write(self, key: str, tensor: Tensor) -> None:
        with self.file.open("ab") as stream:
            write_values(stream, tensor)
        self._header.append(_entry(key, tensor, self._written))
        self._written += tensor.nbytes


def _entry(key: str, tensor: Tensor, start: int) -> str:
    dtype = str(short_name(tensor.dtype)).upper()
    description = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, start + tensor.nbytes]}
    return f",{json.dumps(key)}:{json.dumps(description, separators=(',', ':'))}"
