"""Parses the header of one GGUF file, trusting none of its counts, lengths or offsets.

file = | magic | version | tensor count | key count | keys and values | tensor entries | padding | data |
"""

import itertools
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packweight.checkpoints.gguf.types import ARRAY, FILE_BLOCKS, NUMBER_CODES, STRING, TYPE_NAMES
from packweight.errors import PackweightError

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32

# Each limit is several times what the largest published file needs.
MAX_TENSORS = 1 << 17
MAX_KEYS = 1 << 17
MAX_NAME_BYTES = 1 << 12
MAX_HEADER_BYTES = 1 << 28
MAX_ARRAY_ITEMS = 1 << 23  # in all arrays together
MAX_ARRAYS = 1 << 17
MAX_NESTING = 8
MAX_DIMENSIONS = 8
MAX_VALUES = 1 << 40  # in one tensor


@dataclass(frozen=True)
class Entry:
    type: str
    shape: tuple[int, ...]  # as stored, in PyTorch's order
    offset: int  # from the start of the data section

    @property
    def nbytes(self) -> int:
        block = FILE_BLOCKS[self.type]
        return math.prod(self.shape) // block.values * block.size


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    key_spans: dict[str, slice]  # of each key's type and value in the file
    entries: dict[str, Entry]
    data_start: int
    big_endian: bool


def parse_header(path: Path, data: mmap.mmap) -> Header:
    if data[: len(MAGIC)] != MAGIC:
        raise PackweightError(f"{path} is not a GGUF file; download it again")
    parser = _Parser(path, data)
    version = parser.number("I")
    if version not in (2, 3):
        raise PackweightError(f"{path} is GGUF version {version}; versions 2 and 3 can be read. Convert it again")
    tensor_count = parser.count("Q", MAX_TENSORS, "tensors")
    key_count = parser.count("Q", MAX_KEYS, "keys")

    metadata: dict[str, Any] = {}
    key_spans = {}
    for _ in range(key_count):
        key = parser.new_name(metadata)
        start = parser.position
        metadata[key] = parser.values(parser.number("I"), 1)[0]
        key_spans[key] = slice(start, parser.position)
    entries: dict[str, Entry] = {}
    for _ in range(tensor_count):
        name = parser.new_name(entries)
        entries[name] = parser.entry(name)

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise parser.damaged("general.alignment is not a power of two")
    data_start = parser.position + -parser.position % alignment
    _check_extents(parser, entries, data_start)
    return Header(metadata, key_spans, entries, data_start, big_endian=parser.order == ">")


def _check_extents(parser: "_Parser", entries: dict[str, Entry], data_start: int) -> None:
    # Tensors that overlapped would let a small file stand for any amount of memory.
    extents = sorted(
        (entry.offset, entry.offset + entry.nbytes, name) for name, entry in entries.items() if entry.nbytes
    )
    for (_, stop, first), (start, _, second) in itertools.pairwise(extents):
        if start < stop:
            raise parser.damaged(f"the tensors {first!r} and {second!r} overlap")
    for _, stop, name in extents:
        if data_start + stop > len(parser.data):
            raise parser.truncated(f"the tensor {name!r}, and {data_start + extents[-1][1]:,} are needed")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.position = len(MAGIC)
        self.end = min(len(data), MAX_HEADER_BYTES)
        # The version is small, so its first two bytes are zero only if the high bytes come first.
        self.order = ">" if data[4:6] == b"\0\0" else "<"
        self.arrays = self.array_items = 0

    def damaged(self, cause: str) -> PackweightError:
        return PackweightError(f"{self.path} is damaged: {cause}. Download or convert it again")

    def truncated(self, place: str) -> PackweightError:
        return PackweightError(
            f"{self.path} is truncated: its {len(self.data):,} bytes end before the end of {place}. Download it again"
        )

    def overrun(self, stop: int) -> PackweightError:
        if stop > MAX_HEADER_BYTES:
            return self.damaged(f"its header would take {stop:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        return self.truncated("the header")

    def check_limit(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.damaged(f"it declares {count:,} {what}, and the limit is {limit:,}")
        return count

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self.end:
            raise self.overrun(self.position)
        return self.data[start : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"{self.order}{count}{code}", self.take(count * struct.calcsize(self.order + code)))

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def count(self, code: str, limit: int, what: str) -> int:
        return self.check_limit(self.number(code), limit, what)

    def new_name(self, taken: dict[str, Any]) -> str:
        name = self.take(self.count("Q", MAX_NAME_BYTES, "bytes for a name")).decode(errors="replace")
        if name in taken:
            raise self.damaged(f"the name {name!r} occurs twice")
        return name

    def strings(self, count: int) -> list[str]:
        # A vocabulary spends nearly all of the opening time here, so this loop calls no method of ours.
        data, end, position = self.data, self.end, self.position
        length_at = struct.Struct(self.order + "Q").unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            position = start + length_at(data, position)[0] if start <= end else start
            if position > end:
                raise self.overrun(position)
            strings.append(data[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in NUMBER_CODES:
            return list(self.numbers(NUMBER_CODES[kind], count))
        if kind == STRING:
            return self.strings(count)
        if kind != ARRAY:
            raise self.damaged(f"a key has the unknown value type {kind}")
        self.check_limit(depth + 1, MAX_NESTING, "levels of nested arrays")
        self.arrays = self.check_limit(self.arrays + count, MAX_ARRAYS, "arrays")
        arrays = []
        for _ in range(count):
            item_kind, length = self.number("I"), self.number("Q")
            self.array_items = self.check_limit(self.array_items + length, MAX_ARRAY_ITEMS, "array items")
            arrays.append(self.values(item_kind, length, depth + 1))
        return arrays

    def entry(self, name: str) -> Entry:
        shape = self.numbers("Q", self.count("I", MAX_DIMENSIONS, f"dimensions for {name!r}"))[::-1]
        type_id, offset = self.number("I"), self.number("Q")
        self.check_limit(math.prod(max(size, 1) for size in shape), MAX_VALUES, f"values for {name!r}")
        if type_id not in TYPE_NAMES:
            raise PackweightError(
                f"{self.path}: the tensor {name!r} has the unknown type {type_id}. It may come from a fork of "
                "llama.cpp or a newer one: upgrade packweight, or choose another quantization of this model"
            )
        entry = Entry(TYPE_NAMES[type_id], shape, offset)
        block = FILE_BLOCKS[entry.type]
        if math.prod(shape[-1:]) % block.values:
            raise self.damaged(f"{name!r} has shape {list(shape)}, but {entry.type} has blocks of {block.values}")
        return entry
