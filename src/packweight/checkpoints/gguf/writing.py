"""Writes a GGUF file one tensor at a time, holding none of them in memory."""

import contextlib
import math
import os
import struct
import uuid
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packweight import kernels
from packweight.checkpoints.gguf.checkpoint import ORIGINAL_SHAPE
from packweight.checkpoints.gguf.header import DEFAULT_ALIGNMENT, MAGIC, MAX_DIMENSIONS, MAX_NAME_BYTES, Entry
from packweight.checkpoints.gguf.tensors import PLAIN_DTYPES
from packweight.checkpoints.gguf.types import FILE_BLOCKS, TYPE_IDS
from packweight.checkpoints.gguf.values import pack_string, pack_value
from packweight.checkpoints.writer import COPY_BYTES, Writer, write_values
from packweight.errors import PackweightError
from packweight.tensor import PackedTensor

_VERSION = 3
_FLAT_COLUMNS = 256
PLAIN_TYPES = {dtype: name for name, dtype in PLAIN_DTYPES.items()}


class GGUFWriter(Writer):
    """The header is written last, so `metadata` may be added to during the block, and what a killed process leaves
    behind is not a GGUF file.
    """

    def __init__(self, path: str | os.PathLike[str], metadata: Mapping[str, Any]) -> None:
        super().__init__(path)
        if self.path.is_dir():
            raise PackweightError(f"{self.path} is a folder; give a file name that ends in .gguf")
        self.metadata = {key: value for key, value in metadata.items() if not key.startswith("split.")}
        self._shape_keys = {key: True for key in metadata if key.startswith(ORIGINAL_SHAPE)}  # until their tensors come
        self.entries: dict[str, Entry] = {}
        stated = pack_value(self.metadata.get("general.alignment", DEFAULT_ALIGNMENT))
        self._alignment = int.from_bytes(stated[4:], "little")
        if self._alignment.bit_count() != 1 or self._alignment > COPY_BYTES:
            raise PackweightError(f"cannot write {self.path}: general.alignment should be a small power of two")

    def add(self, name: str, tensor: Tensor) -> None:
        with self._adding(name, tensor):
            self._add(name, tensor)

    def _start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._partial = self.path.with_name(f"packweight-{uuid.uuid4().hex[:12]}.partial")
        self._file = self._partial.open("xb+")

    def _clean_up(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing fails as the write did
            self._file.close()
        self._partial.unlink(missing_ok=True)

    def _add(self, name: str, tensor: Tensor) -> None:
        # A key that came with the tensor says that it was stored flat, as libggml's four dimensions may require.
        if self._shape_keys.pop(ORIGINAL_SHAPE + name, False):
            self.metadata[ORIGINAL_SHAPE + name] = list(tensor.shape)
            if not isinstance(tensor, PackedTensor) and tensor.numel():
                tensor = tensor.reshape(-1, math.gcd(tensor.numel(), _FLAT_COLUMNS))
        if isinstance(tensor, PackedTensor):
            self._add_packed(name, tensor)
        elif tensor.dtype == torch.float8_e4m3fn:
            self._append(name, "f8_e4m3", tensor.shape, tensor)
        elif tensor.dtype in PLAIN_TYPES and tensor.layout == torch.strided:
            self._append(name, PLAIN_TYPES[tensor.dtype], tensor.shape, tensor)
        else:
            raise PackweightError(f"GGUF has no type for a {tensor.layout} tensor of {tensor.dtype}; convert it")

    def _add_packed(self, name: str, weight: PackedTensor) -> None:
        parts = [kernels.arrange(part, tiled=False) for part in weight.parts]
        layout = parts[0].layout
        if any(part.layout.codes not in FILE_BLOCKS for part in parts):
            raise PackweightError(f"{weight.format} is not a GGUF type; save to a folder, or quantize to a GGUF type")
        if weight.transposed or any(part.layout != layout for part in parts):
            found = "transposed" if weight.transposed else weight.format
            raise PackweightError(
                f"a GGUF tensor is rows of one type, and this one is {found}; "
                "quantize it again with pw.quantize(w.dequantize(), format)"
            )
        rows = torch.cat([part.rows for part in parts], dim=-2) if len(parts) > 1 else parts[0].rows
        shape = (*rows.shape[:-1], layout.columns)
        if math.prod(shape) != weight.numel():
            raise PackweightError("it ends inside a packed row; quantize it again")
        if weight.shape[-1:] == shape[-1:]:
            shape = tuple(weight.shape)
        else:
            self.metadata[ORIGINAL_SHAPE + name] = list(weight.shape)
        block, start = FILE_BLOCKS[layout.codes], layout.header_bytes
        self._append(name, layout.codes, shape, rows[..., start : start + layout.columns // block.values * block.size])
        if start:
            scales = rows[..., :start].contiguous().view(torch.float32).view(-1, rows.shape[-2])
            if not name.endswith(".weight") or (scales != scales[:, :1]).any():
                raise PackweightError("GGUF holds one scale for each matrix, beside a name that ends in .weight")
            self._append(name.removesuffix("weight") + "scale", "f32", (len(scales),), scales[:, 0])

    def _append(self, name: str, type_name: str, shape: tuple[int, ...], data: Tensor) -> None:
        if name in self.entries or len(name.encode()) > MAX_NAME_BYTES:
            raise PackweightError("the name is taken or too long; rename the tensor")
        if len(shape) > MAX_DIMENSIONS:
            raise PackweightError(f"it has more than {MAX_DIMENSIONS} dimensions; reshape it")
        self.entries[name] = entry = Entry(type_name, tuple(shape), self._file.tell())
        write_values(self._file, data)
        self._file.write(bytes(-entry.nbytes % self._alignment))

    def _header(self) -> bytes:
        keys = {key: value for key, value in self.metadata.items() if key not in self._shape_keys}
        pieces = [MAGIC, struct.pack("<IQQ", _VERSION, len(self.entries), len(keys))]
        for key, value in keys.items():
            try:
                pieces += pack_string(key), pack_value(value)
            except PackweightError as error:
                raise PackweightError(f"cannot save the key {key} in {self.path}: {error}") from error
        for name, entry in self.entries.items():
            rank = len(entry.shape)
            fields = struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], TYPE_IDS[entry.type], entry.offset)
            pieces += pack_string(name), fields
        header = b"".join(pieces)
        return header + bytes(-len(header) % self._alignment)

    def _finish(self) -> None:
        # Moving the data up in place, last piece first, takes no second copy's worth of disk.
        header, file = self._header(), self._file
        for stop in range(file.tell(), 0, -COPY_BYTES):
            start = max(stop - COPY_BYTES, 0)
            file.seek(start)
            piece = file.read(stop - start)
            file.seek(start + len(header))
            file.write(piece)
        file.seek(0)
        file.write(header)
        file.flush()
        os.fsync(file.fileno())
        file.close()
        self._partial.replace(self.path)
