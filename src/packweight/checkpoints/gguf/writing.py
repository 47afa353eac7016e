"""Writes a GGUF file one tensor at a time, holding none of them in memory."""

import functools
import math
import struct
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packweight import kernels
from packweight.checkpoints.gguf.checkpoint import ORIGINAL_SHAPE
from packweight.checkpoints.gguf.header import (
    DEFAULT_ALIGNMENT,
    MAGIC,
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_KEYS,
    MAX_NAME_BYTES,
    MAX_TENSORS,
    Entry,
)
from packweight.checkpoints.gguf.tensors import PLAIN_DTYPES
from packweight.checkpoints.gguf.types import FILE_BLOCKS, TYPE_IDS
from packweight.checkpoints.gguf.values import pack_string, pack_value
from packweight.checkpoints.publishing import Output
from packweight.checkpoints.writer import require_values, saving_tensor, write_values
from packweight.errors import PackweightError
from packweight.tensor import PackedTensor
from packweight.tensor.parts import joined_shape

Tensors = Iterable[tuple[str, Tensor]]

_VERSION = 3
_FLAT_COLUMNS = 256
_LARGEST_ALIGNMENT = 1 << 24
_GGML_NAME_BYTES = 63
PLAIN_TYPES = {dtype: name for name, dtype in PLAIN_DTYPES.items()}
_TYPES = PLAIN_TYPES | {torch.float8_e4m3fn: "f8_e4m3"}


class _Stored(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    values: Callable[[], Tensor]


class GGUFWriter:
    """Lays out the header from `planned`, and so refuses what a file cannot hold before any work is done.

    Of the planned tensors only the names and shapes count, so they may be on the meta device and of other types.
    """

    def __init__(self, output: Output, keys: Mapping[str, Any], planned: Tensors) -> None:
        self._output = output
        self._keys = {key: value for key, value in keys.items() if not key.startswith("split.")}
        # A key that came with a tensor says that it was stored flat, as libggml's four dimensions may require.
        self._flat = {key.removeprefix(ORIGINAL_SHAPE) for key in keys if key.startswith(ORIGINAL_SHAPE)}
        stated = pack_value(self._keys.get("general.alignment", DEFAULT_ALIGNMENT))
        self._alignment = int.from_bytes(stated[4:], "little")
        if self._alignment.bit_count() != 1 or self._alignment > _LARGEST_ALIGNMENT:
            raise PackweightError(f"cannot write {output.path}: general.alignment should be a small power of two")
        self._entries: dict[str, Entry] = {}
        for name, tensor in planned:
            with saving_tensor(output.path, name, tensor):
                self._plan(name, tensor)
        for name in self._flat - self._entries.keys():
            del self._keys[ORIGINAL_SHAPE + name]
        self._opening = self._packed_keys()
        self._data_start = len(self._header(self._entries))
        self._check_limits()

    def write(self, tensors: Tensors) -> None:
        """The header comes last, so what a killed process leaves behind is not a GGUF file."""
        entries: dict[str, Entry] = {}
        with self._output.draft.open("wb") as file:
            file.seek(self._data_start)
            for name, tensor in tensors:
                with saving_tensor(self._output.path, name, tensor):
                    require_values(tensor)
                    for stored in self._stored(name, tensor):
                        entries[stored.name] = entry = Entry(stored.type, stored.shape, file.tell() - self._data_start)
                        write_values(file, stored.values())
                        file.write(bytes(-entry.nbytes % self._alignment))
                del tensor, stored
            header = self._header(entries)
            assert entries.keys() == self._entries.keys() and len(header) == self._data_start, "not what was planned"
            file.seek(0)
            file.write(header)

    def size_beside(self, tensors: Tensors) -> int:
        """At most what the file takes with these tensors, beside the values of the other planned ones."""
        entries = (Entry(each.type, each.shape, 0) for name, tensor in tensors for each in self._stored(name, tensor))
        return self._data_start + sum(entry.nbytes for entry in entries) + (self._alignment - 1) * len(self._entries)

    def _plan(self, name: str, tensor: Tensor) -> None:
        pieces = self._stored(name, tensor)
        if name in self._flat or pieces[0].shape != tensor.shape:
            self._keys[ORIGINAL_SHAPE + name] = list(tensor.shape)
        for stored in pieces:
            if stored.name in self._entries or len(stored.name.encode()) > MAX_NAME_BYTES:
                raise PackweightError("the name is taken or too long; rename the tensor")
            if tensor.dim() > MAX_DIMENSIONS:
                raise PackweightError(f"it has more than {MAX_DIMENSIONS} dimensions; reshape it")
            self._entries[stored.name] = Entry(stored.type, stored.shape, 0)

    def _stored(self, name: str, tensor: Tensor) -> list[_Stored]:
        if isinstance(tensor, PackedTensor):
            return _stored_packed(name, tensor)
        if tensor.dtype not in _TYPES or tensor.layout != torch.strided:
            raise PackweightError(f"GGUF has no type for a {tensor.layout} tensor of {tensor.dtype}; convert it")
        shape = tuple(tensor.shape)
        if name in self._flat and tensor.numel():
            columns = math.gcd(tensor.numel(), _FLAT_COLUMNS)
            shape = tensor.numel() // columns, columns
        return [_Stored(name, _TYPES[tensor.dtype], shape, lambda: tensor)]

    def _packed_keys(self) -> bytes:
        pieces = [MAGIC, struct.pack("<IQQ", _VERSION, len(self._entries), len(self._keys))]
        for key, value in self._keys.items():
            try:
                pieces += pack_string(key), pack_value(value)
            except PackweightError as error:
                raise PackweightError(f"cannot save the key {key} in {self._output.path}: {error}") from error
        return b"".join(pieces)

    def _header(self, entries: Mapping[str, Entry]) -> bytes:
        pieces = [self._opening]
        for name, entry in entries.items():
            rank = len(entry.shape)
            fields = struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], TYPE_IDS[entry.type], entry.offset)
            pieces += pack_string(name), fields
        header = b"".join(pieces)
        return header + bytes(-len(header) % self._alignment)

    def _check_limits(self) -> None:
        """Those of the reader, so that every file that is written can be opened."""
        path = self._output.path
        for count, limit, what in (
            (len(self._entries), MAX_TENSORS, "tensors"),
            (len(self._keys), MAX_KEYS, "keys"),
            (self._data_start, MAX_HEADER_BYTES, "bytes of header"),
        ):
            if count > limit:
                raise PackweightError(f"cannot write {path}: it has {count:,} {what}, and the limit is {limit:,}")
        long = [name for name in self._entries if len(name.encode()) > _GGML_NAME_BYTES]
        if long and "config" not in self._keys:  # a file with a config is for packweight alone
            warnings.warn(
                f"programs built on libggml will not open {path}: they take names of up to {_GGML_NAME_BYTES} bytes, "
                f"and {len(long)} are longer, such as {long[0]}",
                stacklevel=2,
            )


def _stored_packed(name: str, weight: PackedTensor) -> list[_Stored]:
    layouts = [replace(part.layout, tiled=False) for part in weight.parts]
    layout = layouts[0]
    if any(each.codes not in FILE_BLOCKS or each.format == "fp8" for each in layouts):
        raise PackweightError(f"{weight.format} is not a GGUF type; save to a folder, or quantize to a GGUF type")
    if weight.transposed or layout.ordered or len(set(layouts)) > 1:
        found = "transposed" if weight.transposed else "reordered" if layout.ordered else weight.format
        raise PackweightError(
            f"a GGUF tensor is rows of one type, and this one is {found}; "
            "quantize it again with pw.quantize(w.dequantize(), format)"
        )
    shape = joined_shape(weight.parts)
    block, start = FILE_BLOCKS[layout.codes], layout.header_bytes
    if math.prod(shape) != weight.numel() or layout.columns % block.values:
        raise PackweightError("it ends inside a packed row or block; quantize it again")

    @functools.cache
    def rows() -> Tensor:
        parts = [kernels.arrange(part, tiled=False).rows for part in weight.parts]
        return torch.cat(parts, dim=-2) if len(parts) > 1 else parts[0]

    def codes() -> Tensor:
        return rows()[..., start : start + layout.columns // block.values * block.size]

    def scales() -> Tensor:
        values = rows()[..., :start].contiguous().view(torch.float32).view(-1, shape[-2])
        if not name.endswith(".weight") or (values != values[:, :1]).any():
            raise PackweightError(
                "GGUF holds one scale for each matrix, beside a name that ends in .weight; dequantize this one, or "
                "quantize it to another format"
            )
        return 1 / values[:, 0] if layout.scales == "divisor" else values[:, 0]

    stored = [_Stored(name, layout.codes, tuple(weight.shape) if weight.shape[-1:] == shape[-1:] else shape, codes)]
    if start:
        stored.append(_Stored(name.removesuffix("weight") + "scale", "f32", (math.prod(shape[:-2]),), scales))
    return stored
