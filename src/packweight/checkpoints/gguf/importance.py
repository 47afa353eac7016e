"""llama.cpp's importance matrices: the mean square of each input of each weight, under the weight's GGUF name."""

import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from packweight.checkpoints.gguf.checkpoint import GGUFCheckpoint
from packweight.checkpoints.gguf.header import MAGIC, MAX_NAME_BYTES, MAX_TENSORS
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.paths import user_path
from packweight.checkpoints.publishing import Output
from packweight.errors import PackweightError

_SUMS, _COUNTS = ".in_sum2", ".counts"
_WAY_OUT = "give a file that llama-imatrix wrote"


def read_importance(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """float32 [experts or 1, columns] for each weight. The older file keeps no shapes, and gives a single row."""
    path = user_path(path)
    if not path.is_file():
        raise PackweightError(f"the importance matrix {path} is not a file; {_WAY_OUT}")
    try:
        with path.open("rb") as file:
            is_gguf = file.read(len(MAGIC)) == MAGIC
            file.seek(0)
            entries = _read_gguf(path) if is_gguf else _read_older(file, path.stat().st_size)
    except OSError as error:
        raise PackweightError(f"the importance matrix {path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise PackweightError(f"{path} is not an importance matrix: {error}; {_WAY_OUT}") from error
    for name, values in entries.items():
        if not (values.isfinite() & (values >= 0)).all():
            raise PackweightError(f"{path}: the importance of {name!r} is negative or not finite; compute it again")
    return entries


def write_importance(
    output: Output,
    statistics: Mapping[str, tuple[Tensor, Tensor]],
    datasets: Sequence[str],
    chunk_count: int,
    chunk_size: int,
) -> None:
    """`statistics` has each weight's sums of squared inputs [experts or 1, columns], and how many each row sums."""
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": list(datasets) or [""],
        "imatrix.chunk_count": chunk_count,
        "imatrix.chunk_size": chunk_size,
    }
    tensors = {}
    for name, (sums, counts) in sorted(statistics.items()):
        tensors[name + _SUMS] = sums.float().reshape(counts.numel(), -1).squeeze(0)
        tensors[name + _COUNTS] = counts.float().reshape(-1, 1).squeeze(0)
    GGUFWriter(output, metadata, tensors.items()).write(tensors.items())


def _read_gguf(path: Path) -> dict[str, Tensor]:
    checkpoint, entries = GGUFCheckpoint(path), {}
    for name in (key.removesuffix(_SUMS) for key in checkpoint.tensors if key.endswith(_SUMS)):
        if any(getattr(checkpoint.tensors.get(name + end), "format", None) != "f32" for end in (_SUMS, _COUNTS)):
            raise ValueError(f"{name!r} needs float32 sums and counts")
        sums, counts = checkpoint.read(name + _SUMS), checkpoint.read(name + _COUNTS).reshape(-1, 1)
        if not sums.numel() or not len(counts) or sums.numel() % len(counts):
            raise ValueError(f"the sums and counts of {name!r} differ in shape")
        entries[name] = torch.where(counts > 0, sums.reshape(len(counts), -1) / counts, 1.0)
    if not entries:
        raise ValueError(f"no tensor's name ends in {_SUMS}")
    return entries


def _read_older(file: BinaryIO, size: int) -> dict[str, Tensor]:
    def take(count: int) -> bytes:
        if file.tell() + count > size:
            raise ValueError("it ends too early")
        return file.read(count)

    def integer(low: int, high: int) -> int:
        (value,) = struct.unpack("<i", take(4))
        if not low <= value <= high:
            raise ValueError(f"the count before byte {file.tell()} is {value}")
        return value

    entries = {}
    for _ in range(integer(1, MAX_TENSORS)):
        name = take(integer(1, MAX_NAME_BYTES)).decode()
        calls = integer(0, 1 << 31)
        values = np.frombuffer(take(4 * integer(1, 1 << 31)), "<f4")
        entries[name] = torch.tensor(values[None]) / max(calls, 1)
    return entries
