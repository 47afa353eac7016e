"""A folder, or one of its files, as {name: tensor}."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packweight.checkpoints.base import Checkpoint, TensorInfo
from packweight.checkpoints.folder import own
from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor, read_file, read_json
from packweight.checkpoints.folder.padding import crop, true_shape
from packweight.checkpoints.folder.scheme import SCHEMES
from packweight.checkpoints.folder.settings import find_settings
from packweight.checkpoints.folder.shards import weight_files
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

# The last part of a tensor's name that gives away a method that no config declares.
_NEEDING_CONFIG = {"qweight": "GPTQ or AWQ", "weight_packed": "compressed-tensors"}


class FolderCheckpoint(Checkpoint):
    """`path` is a folder, or one safetensors or `.bin` file, which takes the config.json beside it if there is one.

    `files` are the folder's weights, where another loader has chosen them.
    """

    def __init__(self, path: str | os.PathLike[str], files: list[Path] | None = None) -> None:
        self.path, self._files = Path(path), files
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.metadata = read_json(self.folder / "config.json")
        schemes = self._schemes()
        self._plain = self._read_headers()
        self.is_pickled = any(tensor.is_pickled for tensor in self._plain.values())
        self._layers: dict[str, tuple[Scheme, StoredLayer]] = {}
        self.tensors = {}
        stored = dict(self._plain)
        for key, tensor in stored.items():
            if not any(scheme.flags and scheme.flags.fullmatch(key) for scheme in schemes):
                self.tensors[key] = TensorInfo(tensor.dtype, tensor.shape, tensor.nbytes)
        for key in list(self.tensors):
            for scheme in schemes:
                if layer := scheme.claim(key, stored):
                    self._add_layer(scheme, layer)
        self._refuse_strays(schemes)

    def read(self, name: str) -> "Tensor":
        if name not in self.tensors:
            raise PackweightError(f"{self.path} has no tensor {name!r}; `packweight inspect` lists its tensors")
        shape = self.tensors[name].shape
        if name in self._plain:
            tensor = self._plain[name].read()
            return tensor if tensor.shape == shape else tensor[: shape[0]]  # the bias of a padded layer
        scheme, layer = self._layers[name]
        with self._naming_in_errors(layer):
            weight = crop(scheme.read(layer), shape)
        self.release(name)  # most weights are rearranged copies
        return weight

    def release(self, name: str) -> None:
        if name in self._plain:
            self._plain[name].release()
        for field in self._layers[name][1].fields.values() if name in self._layers else ():
            field.release()

    def is_packed(self, name: str) -> bool:
        return name in self._layers

    def is_out_by_in(self, name: str) -> bool:
        """Whether the entry is [out, in] even if its module holds it transposed."""
        return name in self._layers and self._layers[name][0].is_out_by_in

    def is_filler(self, name: str) -> bool:
        """Whether the entry is a bias of zeros, which its writer may have added to a layer that has none."""
        scheme, _ = self._layers.get(name.removesuffix("bias") + "weight", (Scheme, None))
        return name.endswith(".bias") and scheme.adds_zero_biases and not self.read(name).any()

    def refuse_adapter(self) -> None:
        """transformers applies an adapter that lies beside the weights, so the folder is not the weights' model."""
        if self.path.is_dir() and (self.path / "adapter_config.json").exists():
            first, *others = self._weight_files()
            way = "move the adapter_* files to a folder of their own" if others else f"give {first} as the source"
            raise PackweightError(
                f"{self.path} holds a peft adapter beside its weights, which would be left out. For the base model, "
                f"{way}; `PeftModel.from_pretrained(model, folder)` then adds the adapter"
            )

    def padding(self, name: str) -> tuple[int, int]:
        """The multiples to which the outputs and the inputs of an entry were padded."""
        if name not in self._layers:
            return 1, 1
        scheme, layer = self._layers[name]
        return scheme.padding(layer)

    def _weight_files(self) -> list[Path]:
        if self._files or not self.path.is_dir():
            return self._files or [self.path]
        named = self.metadata.get("transformers_weights")
        return weight_files(self.path, None if named == own.NOTICE else named)

    def _read_headers(self) -> dict[str, StoredTensor]:
        try:
            files = self._weight_files()
        except OSError as error:
            raise PackweightError(f"cannot list {self.path}: {error}") from error
        stored: dict[str, StoredTensor] = {}
        for file in files:
            for key, tensor in read_file(file).items():
                if stored.setdefault(key, tensor) is not tensor:
                    raise PackweightError(
                        f"{self.path}: tensor {key!r} is in both {stored[key].file.name} and {file.name}; "
                        "give one file, or move the other away"
                    )
        return stored

    def _add_layer(self, scheme: Scheme, layer: StoredLayer) -> None:
        with self._naming_in_errors(layer):
            for field in layer.fields.values():
                self._plain.pop(field.key, None)
                self.tensors.pop(field.key, None)
            if layer.name in self.tensors or layer.name in self._layers:
                raise PackweightError("it is stored twice, in different forms; keep one of them")
            format, padded = scheme.describe(layer)
            shape = true_shape(layer.prefix, padded, scheme.padding(layer), self.metadata)
        self._layers[layer.name] = scheme, layer
        self.tensors[layer.name] = TensorInfo(format, shape, sum(field.nbytes for field in layer.fields.values()))
        bias = self._plain.get(f"{layer.prefix}.bias")
        if bias and shape != padded and bias.shape == padded[:1]:
            self.tensors[bias.key] = TensorInfo(bias.dtype, shape[:1], bias.nbytes)

    def _schemes(self) -> list[Scheme]:
        """Those that may have layers here."""
        settings = find_settings(self.folder, self.metadata)
        schemes = [scheme({**self.metadata, "quantization_config": settings}) for scheme in SCHEMES.values()]
        declared = [scheme for scheme in schemes if scheme.is_declared(settings)]
        if not declared and settings.get("quant_method") is not None:
            raise self._unsupported(f"{settings['quant_method']!s:.80}")
        for scheme in declared:
            try:
                scheme.check_settings()
            except PackweightError as error:
                raise PackweightError(f"{self.path} ({scheme.title}): {error}") from error
        alone = [scheme for scheme in declared if scheme.needs_config]
        return alone or [scheme for scheme in schemes if not scheme.needs_config]

    def _refuse_strays(self, schemes: list[Scheme]) -> None:
        for key, tensor in self._plain.items():
            field = key.rpartition(".")[2]
            if field == "trellis":
                raise self._unsupported("EXL3")
            if field == "weight" and tensor.dtype == "u32" and key.removesuffix(field) + "scales" in self._plain:
                raise self._unsupported("MLX")
            if field in _NEEDING_CONFIG:
                raise PackweightError(
                    f"{self.path} looks quantized with {_NEEDING_CONFIG[field]}, as it has {key!r}, but its config "
                    "does not say so; put the checkpoint's own config files beside it"
                )
            for scheme in schemes:
                if key in self.tensors and scheme.is_stray(key, tensor.dtype):
                    raise PackweightError(
                        f"{tensor.file}: tensor {key!r} belongs to no whole {scheme.title} layer, and cannot be left "
                        "out; the checkpoint is incomplete, or of a variant that is not supported"
                    )

    def _unsupported(self, method: str) -> PackweightError:
        titles = ", ".join(scheme.title for scheme in SCHEMES.values() if scheme.methods)
        return PackweightError(
            f"{self.path} is quantized with {method}, which is not supported; use a copy of the model in one of these: "
            f"GGUF, {titles}. `packweight quantize` makes one from the original"
        )

    @contextlib.contextmanager
    def _naming_in_errors(self, layer: StoredLayer) -> Iterator[None]:
        try:
            yield
        except PackweightError as error:
            file = next(iter(layer.fields.values())).file
            raise PackweightError(f"{file}: tensor {layer.name!r}: {error}") from error
