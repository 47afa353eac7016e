"""Writes one safetensors file, a tensor at a time.

The library wants all tensors at once, and the header precedes the data, so they wait in a spool on the disk.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packweight.checkpoints.folder.files import short_name
from packweight.checkpoints.writer import COPY_BYTES, write_values
from packweight.errors import PackweightError


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    size: int


class SpooledFile:
    def __init__(self, file: Path) -> None:
        self.file, self._spool = file, file.with_suffix(".spool")
        self.entries: dict[str, _Entry] = {}
        self.size = 0
        self.closed = False

    def append(self, key: str, tensor: Tensor) -> None:
        if short_name(tensor.dtype) is None or tensor.layout != torch.strided:
            raise PackweightError(f"safetensors cannot hold a {tensor.layout} tensor of {tensor.dtype}; convert it")
        with self._spool.open("ab") as spool:
            write_values(spool, tensor)
        self.entries[key] = _Entry(tensor.dtype, tuple(tensor.shape), self.size, tensor.nbytes)
        self.size += tensor.nbytes

    def close(self) -> None:
        # Widest types first, which aligns every tensor.
        ordered = sorted(self.entries.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for key, entry in ordered:
            dtype = str(short_name(entry.dtype)).upper()
            header[key] = {"dtype": dtype, "shape": entry.shape, "data_offsets": [offset, offset + entry.size]}
            offset += entry.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self._spool.open("rb") as spool, self.file.open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            for _, entry in ordered:
                spool.seek(entry.start)
                for done in range(0, entry.size, COPY_BYTES):
                    stream.write(spool.read(min(COPY_BYTES, entry.size - done)))
            stream.flush()
            os.fsync(stream.fileno())
        self._spool.unlink()
        self.closed = True
