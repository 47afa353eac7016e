"""The tensors of one safetensors or `.bin` file, as they are stored."""

import ctypes
import json
import math
import mmap
import pickle
import sys
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from packweight.checkpoints.mapping import drop_pages, map_file
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

# Our name for each type, which is safetensors' in lower case, and torch's.
TORCH_NAMES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
    "bool": "bool",
    "c64": "complex64",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f8_e8m0": "float8_e8m0fnu",
}
_SHORT_NAMES = {long: short for short, long in TORCH_NAMES.items()}
MAX_JSON_BYTES = 1 << 27
MAX_JSON_NESTING = 64
MAX_DIMENSIONS = 64
_LENGTH_BYTES = 8
# A zip archive, and the bare pickles that preceded it.
PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def torch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def short_name(dtype: object) -> str | None:
    """Our name for a torch dtype, if a file can hold it."""
    return _SHORT_NAMES.get(torch_name(dtype))


@dataclass(frozen=True, eq=False)
class StoredTensor(ABC):
    file: Path
    key: str
    dtype: str  # a key of TORCH_NAMES
    shape: tuple[int, ...]
    nbytes: int
    is_pickled: ClassVar[bool] = False

    @abstractmethod
    def read(self) -> "Tensor":
        """The tensor, which maps the file copy-on-write where it can."""

    @abstractmethod
    def raw(self) -> bytes:
        """The bytes of a small tensor. A safetensors file gives them without torch."""

    def release(self) -> None:  # noqa: B027
        """Lets the system drop the file's pages behind this tensor."""


@dataclass(frozen=True, eq=False)
class _MappedTensor(StoredTensor):
    mapping: mmap.mmap
    offset: int

    def read(self) -> "Tensor":
        import torch

        dtype = getattr(torch, TORCH_NAMES[self.dtype])
        if not self.nbytes:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        data = torch.frombuffer(self.mapping, dtype=torch.uint8, count=self.nbytes, offset=self.offset)
        return (data.clone() if self.offset % dtype.itemsize else data).view(dtype).view(self.shape)

    def raw(self) -> bytes:
        return self.mapping[self.offset : self.offset + self.nbytes]

    def release(self) -> None:
        drop_pages(self.mapping, self.offset, self.nbytes)


@dataclass(frozen=True, eq=False)
class _LoadedTensor(StoredTensor):
    tensor: "Tensor"
    is_mapped: bool
    is_pickled = True

    def read(self) -> "Tensor":
        return self.tensor.detach().contiguous()

    def raw(self) -> bytes:
        import torch

        return self.read().flatten().view(torch.uint8).numpy().tobytes()

    def release(self) -> None:
        """torch keeps its mapping to itself, so the pages are named by their addresses."""
        if self.is_mapped and self.tensor.is_contiguous() and sys.platform == "linux":
            start = self.tensor.data_ptr()
            first, stop = start + -start % mmap.PAGESIZE, (start + self.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
            if stop > first:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(stop - first), mmap.MADV_DONTNEED)


def read_file(file: Path) -> dict[str, StoredTensor]:
    try:
        if not file.is_file():
            raise PackweightError(f"{file} is missing or is not a regular file; fetch it again")
        with file.open("rb") as stream:
            start = stream.read(_LENGTH_BYTES + 1)
        if start.endswith(b"{") or not start.startswith(PYTORCH_STARTS):
            return _read_safetensors(file)
        return _read_pickle(file)
    except OSError as error:
        raise PackweightError(f"cannot read {file}: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    if not file.is_file():
        return {}
    try:
        if file.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"the limit is {MAX_JSON_BYTES:,} bytes")
        content = json.loads(file.read_bytes())
        _check_nesting(content)
    except (OSError, ValueError, RecursionError) as error:
        raise PackweightError(f"cannot read {file} as JSON ({error}); repair it or fetch it again") from error
    if not isinstance(content, dict):
        raise PackweightError(f"{file} should hold a JSON object; repair it or fetch it again")
    return content


def _check_nesting(content: Any) -> None:
    """Whoever copies or prints a config does so by recursion."""
    level = [content]
    for _ in range(MAX_JSON_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    if containers:
        raise ValueError(f"the limit is {MAX_JSON_NESTING} levels of nesting")


def _read_safetensors(file: Path) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    try:  # the library checks every size and offset, but does not reveal the offsets
        with safe_open(file, framework="numpy"):
            pass
    except SafetensorError as error:
        raise PackweightError(
            f"{file} is not a whole safetensors or PyTorch file ({error}); if it is a download, fetch it again"
        ) from error
    mapping = map_file(file)
    data_start = _LENGTH_BYTES + int.from_bytes(mapping[:_LENGTH_BYTES], "little")
    header = json.loads(mapping[_LENGTH_BYTES:data_start])
    header.pop("__metadata__", None)
    tensors: dict[str, StoredTensor] = {}
    for key, entry in header.items():
        dtype, shape, (start, stop) = entry["dtype"].lower(), tuple(entry["shape"]), entry["data_offsets"]
        if dtype not in TORCH_NAMES or len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 2**63:
            raise PackweightError(
                f"{file}: tensor {key!r} is {dtype} of shape {list(shape)!s:.200}, which is not supported"
            )
        tensors[key] = _MappedTensor(file, key, dtype, shape, stop - start, mapping, data_start + start)
    return tensors


def _can_be_mapped(file: Path) -> bool:
    """torch swaps the bytes of a foreign byte order in place, and releasing the pages would undo that."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        records = [name for name in archive.namelist() if name.endswith("/byteorder")]
        return all(archive.open(name).read(8) == sys.byteorder.encode() for name in records[:1])


def _read_pickle(file: Path) -> dict[str, StoredTensor]:
    import torch

    try:
        mapped = _can_be_mapped(file)
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise PackweightError(
            f"{file} is damaged or holds more than tensors, and code in a checkpoint is never run; "
            "use a safetensors copy of it"
        ) from error
    except Exception as error:  # torch reports a damaged archive with many types
        raise PackweightError(f"{file} is not a whole PyTorch file ({error}); fetch it again") from error
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    if not isinstance(state, dict):
        raise PackweightError(f"{file} holds a {type(state).__name__}, not a state dict; save `model.state_dict()`")
    tensors: dict[str, StoredTensor] = {}
    # Reading copies a strided view, and views can repeat a few bytes to any size. Tied weights repeat theirs a little.
    room = 4 * file.stat().st_size + (1 << 20)
    for key, tensor in state.items():
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu
        dtype = short_name(tensor.dtype) if plain else None
        room -= tensor.nbytes if plain and not tensor.is_contiguous() else 0
        if not isinstance(key, str) or dtype is None or room < 0:
            raise PackweightError(f"{file}: entry {key!r} is not a plain tensor; save a state dict of plain tensors")
        tensors[key] = _LoadedTensor(file, key, dtype, tuple(tensor.shape), tensor.nbytes, tensor, mapped)
    return tensors


def held_in_memory(key: str, tensor: "Tensor") -> StoredTensor:
    """An entry of a state dict, for a scheme to read."""
    dtype = short_name(getattr(tensor, "dtype", None))
    if dtype is None or tensor.is_meta:
        raise PackweightError(f"entry {key!r} of the state dict is not a plain tensor with values")
    return _LoadedTensor(Path(), key, dtype, tuple(tensor.shape), tensor.nbytes, tensor.cpu(), False)
