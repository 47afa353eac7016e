"""Writes a folder one tensor at a time, holding none of them in memory."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from packweight.checkpoints.folder.files import SHORT_NAMES, read_json
from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, Scheme, scheme_class
from packweight.checkpoints.folder.shards import INDEX_SUFFIX
from packweight.checkpoints.folder.staging import new_staging_folder, publish
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.tensor import PackedTensor
from packweight.tensor.parts import arrange

SHARD_BYTES = 4 << 30
_COPY_BYTES = 1 << 24
_QUANTIZATION_KEYS = ("quantization_config", "quantization_bit", "quantization_embeddings")


class FolderWriter:
    """A context manager. `path` changes only when the block ends without an exception.

    `config` becomes config.json, with its quantization keys set to match the tensors. Without one, the folder keeps
    the config that it has. Further files, such as a tokenizer's, can be put in `folder` during the block.
    A layer that its ecosystem cannot hold is stored dense with a warning or, if `extended`, in a form of our own.
    """

    def __init__(
        self, path: str | os.PathLike[str], config: Mapping[str, Any] | None = None, extended: bool = False
    ) -> None:
        self.path, self.extended = Path(path), extended
        if self.path.is_file() or (self.path.suffix in (".safetensors", ".bin") and not self.path.is_dir()):
            raise PackweightError(f"{self.path} names a file; give a folder, or a file name that ends in .gguf")
        config = read_json(self.path / "config.json") if config is None else config
        self.config = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
        # What the caller knows ahead of the tensors, as module names: those with a bias, dense linear layers that
        # are not stored because they are tied, and tables that no loader would take for linear layers.
        self.biased: set[str] = set()
        self.tied: list[str] = []
        self.embeddings: set[str] = set()
        self._obstacles: dict[str, str] = {}
        self._scheme: Scheme | None = None
        self._shards: list[_Shard] = []
        self._biases: dict[str, Tensor] = {}
        self._packed: set[str] = set()
        self._dense: list[str] = []
        self._keys: set[str] = set()

    def __enter__(self) -> Self:
        with self._writing():
            self.folder = new_staging_folder(self.path)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                with self._writing():
                    self._finish()
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)

    def add(self, name: str, tensor: Tensor, obstacle: str | None = None) -> None:
        """A packed weight is stored as [..., out, in], even if it is held transposed."""
        with self._writing():
            try:
                self._add(name, tensor, obstacle)
            except PackweightError as error:
                raise PackweightError(f"cannot save tensor {name!r} in {self.path}: {error}") from error

    def _add(self, name: str, tensor: Tensor, obstacle: str | None) -> None:
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise PackweightError(f"a state maps names to tensors, but this is a {type(tensor).__name__}")
        if tensor.is_meta:
            raise PackweightError("it is on the meta device and has no values; load or un-offload it first")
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
        shape = (tensor.mT if tensor.transposed else tensor).shape
        weight = PackedTensor([arrange(part, tiled=False) for part in tensor.parts], shape, tensor.dtype)
        obstacle = obstacle or scheme.obstacle(name, weight, layer in self.biased)
        if obstacle and not self.extended:
            self._obstacles[layer] = obstacle
            self._add(name, tensor.dequantize(), None)
        else:
            self._packed.add(layer)
            self._store((scheme.write_extended if obstacle else scheme.write)(name, weight))

    def _scheme_for(self, weight: PackedTensor) -> Scheme:
        for part in weight.parts:
            format = part.layout.format
            if format not in SCHEME_OF_FORMAT:
                raise PackweightError(f"{format} is a GGUF type; save a model with only such types to a .gguf file")
            wanted = scheme_class(SCHEME_OF_FORMAT[format])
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
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._shards and self._shards[-1].size + size > SHARD_BYTES:
            self._shards[-1].close()
        if not self._shards or self._shards[-1].closed:
            self._shards.append(_Shard(self.folder / f"{len(self._shards)}.part"))
        for key, tensor in tensors.items():
            if key in self._keys or key == "__metadata__":
                raise PackweightError(f"the name {key!r} is taken; rename the tensor")
            self._keys.add(key)
            self._shards[-1].append(key, tensor)

    def _finish(self) -> None:
        scheme = self._scheme
        for name, bias in self._biases.items():
            self._store({name: scheme.write_bias(bias) if scheme and name[: -len(".bias")] in self._packed else bias})
        if not self._shards:
            raise PackweightError(f"there are no tensors to save in {self.path}")
        self._shards[-1].close()
        stem = "diffusion_pytorch_model" if "_class_name" in self.config else (scheme or Scheme).file_stem
        count = len(self._shards)
        files: dict[str, str] = {}
        for number, shard in enumerate(self._shards, 1):
            name = f"{stem}-{number:05}-of-{count:05}.safetensors" if count > 1 else f"{stem}.safetensors"
            shard.file.rename(self.folder / name)
            files |= dict.fromkeys(shard.entries, name)
        if count > 1:
            index = {"metadata": {"total_size": sum(shard.size for shard in self._shards)}, "weight_map": files}
            self.write_json(f"{stem}.safetensors{INDEX_SUFFIX}", index)
        dense_layers = [layer for layer in self._dense + self.tied if layer not in self.embeddings | self._packed]
        entries = scheme.config_entries(list(dict.fromkeys(dense_layers))) if scheme and self._packed else {}
        self.write_json("config.json", self.config | entries)
        if scheme and self._obstacles:
            self._warn_of_obstacles(scheme)
        publish(self.folder, self.path)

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

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        with self._writing():
            (self.folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PackweightError(f"cannot write {self.path}, which is left as it was: {error}") from error


def plain_floats(tensor: Tensor) -> Tensor:
    """A model holds 16-bit weights packed when it computes in another dtype. They are saved as they came."""
    if isinstance(tensor, PackedTensor) and tensor.format in FLOAT_TYPES:
        return tensor.dequantize(FLOAT_TYPES[tensor.format])
    return tensor


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    size: int


class _Shard:
    """One safetensors file. Its header precedes the data and the library wants all tensors at once, so they spool."""

    def __init__(self, file: Path) -> None:
        self.file, self._spool = file, file.with_suffix(".spool")
        self.entries: dict[str, _Entry] = {}
        self.size = 0
        self.closed = False

    def append(self, key: str, tensor: Tensor) -> None:
        if _short_name(tensor.dtype) is None or tensor.layout != torch.strided:
            raise PackweightError(f"safetensors cannot hold a {tensor.layout} tensor of {tensor.dtype}; convert it")
        with self._spool.open("ab") as spool:
            if tensor.numel():
                spool.write(tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
        self.entries[key] = _Entry(tensor.dtype, tuple(tensor.shape), self.size, tensor.nbytes)
        self.size += tensor.nbytes

    def close(self) -> None:
        # Widest types first, which aligns every tensor.
        ordered = sorted(self.entries.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for key, entry in ordered:
            dtype = str(_short_name(entry.dtype)).upper()
            header[key] = {"dtype": dtype, "shape": entry.shape, "data_offsets": [offset, offset + entry.size]}
            offset += entry.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self._spool.open("rb") as spool, self.file.open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            for _, entry in ordered:
                spool.seek(entry.start)
                for done in range(0, entry.size, _COPY_BYTES):
                    stream.write(spool.read(min(_COPY_BYTES, entry.size - done)))
            stream.flush()
            os.fsync(stream.fileno())
        self._spool.unlink()
        self.closed = True


def _short_name(dtype: torch.dtype) -> str | None:
    return SHORT_NAMES.get(str(dtype).removeprefix("torch."))
