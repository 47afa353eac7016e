"""Turns the bytes of a GGUF entry into a tensor, without a copy wherever the file's form is also ours."""

import math
import mmap
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.checkpoints.gguf.header import Entry, Header
from packweight.checkpoints.gguf.types import FILE_BLOCKS, SWAPPED_FIELDS
from packweight.errors import PackweightError
from packweight.formats.float8 import refuse_nan
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.tensor import PackedTensor

PLAIN_DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}


def map_tensor(data: mmap.mmap, header: Header, entry: Entry, shape: tuple[int, ...], scale: Tensor | None) -> Tensor:
    dtype = PLAIN_DTYPES.get(entry.type)
    if not entry.nbytes:
        return torch.empty(shape, dtype=dtype or torch.float32)
    start = header.data_start + entry.offset
    raw = torch.frombuffer(data, dtype=torch.uint8, count=entry.nbytes, offset=start)
    if header.big_endian:
        raw = _swap_bytes(raw, entry.type)
    elif start % (dtype or torch.int32).itemsize:
        raw = raw.clone()
    if dtype:
        return raw.view(dtype).view(shape)
    return PackedTensor([_matrix(raw, entry, shape, scale)], shape)


def _matrix(raw: Tensor, entry: Entry, shape: tuple[int, ...], scale: Tensor | None) -> PackedMatrix:
    layout = Layout(entry.type, entry.type, columns=math.prod(entry.shape[-1:]))
    stack = entry.shape[:-1] if len(entry.shape) == 3 else (math.prod(entry.shape[:-1]),)
    rows = raw.view(*stack, -1)
    if rows.shape[-1] < layout.row_bytes:  # f8_e4m3 is stored value by value
        rows = F.pad(rows, (0, layout.row_bytes - rows.shape[-1]))
    if scale is not None:
        if entry.type == "f8_e4m3":
            refuse_nan(rows)
        layout = replace(layout, scales="f32")
        headers = scale.view(torch.uint8).view(-1, *[1] * (len(stack) - 1), 4).expand(*stack, 4)
        rows = torch.cat([headers, rows], dim=-1)
    return PackedMatrix(layout, rows if shape == entry.shape else rows.flatten(end_dim=-2))


def _swap_bytes(raw: Tensor, type_name: str) -> Tensor:
    if type_name not in SWAPPED_FIELDS:
        raise PackweightError(f"{type_name} has no agreed big-endian form; use the little-endian file")
    blocks = raw.view(-1, FILE_BLOCKS[type_name].size).clone()
    for offset, width in SWAPPED_FIELDS[type_name]:
        blocks[:, offset : offset + width] = blocks[:, offset : offset + width].flip(-1)
    return blocks.view(-1)
