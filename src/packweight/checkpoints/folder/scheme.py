"""How an ecosystem spreads one quantized weight over several stored tensors, and what it adds to config.json.

The modules that define schemes import torch only inside `read` and `write`, so that describing a folder needs none.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from packweight.checkpoints.folder.files import StoredTensor
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.tensor import PackedTensor

# The module beside this one whose `SCHEME` class stores each format.
SCHEME_OF_FORMAT = {
    **dict.fromkeys(("nf4", "fp4"), "bnb"),
    **dict.fromkeys(("int8", "int4"), "chatglm"),
    **dict.fromkeys(("higgs2", "higgs3", "higgs4", "higgs8"), "higgs"),
    "exl2": "exl2",
}


@dataclass(frozen=True)
class Layer:
    """The stored tensors of one quantized weight."""

    name: str  # the entry that they become, usually "P.weight"
    fields: dict[str, StoredTensor]

    @property
    def prefix(self) -> str:
        return self.name.removesuffix(".weight")

    def field(
        self, name: str, dtypes: Sequence[str] | None = None, shape: Sequence[int | None] | None = None
    ) -> StoredTensor:
        """A field that must exist, with one of `dtypes` and with `shape`, in which None stands for any size."""
        if name not in self.fields:
            raise PackweightError(f"its {name} is missing; the checkpoint is incomplete, so fetch it again")
        found = self.fields[name]
        if dtypes is not None and found.dtype not in dtypes:
            raise PackweightError(f"its {name} should be {' or '.join(dtypes)}, not {found.dtype}")
        if shape is not None and (
            len(shape) != len(found.shape)
            or any(size not in (None, got) for size, got in zip(shape, found.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise PackweightError(f"its {name} should have shape [{wanted}], not {list(found.shape)}")
        return found


class Scheme(ABC):
    """An instance reads or writes one checkpoint. Its caller adds the file and the tensor to error messages."""

    title: ClassVar[str]  # the ecosystem's name in messages
    # A layer P is quantized when `P.<marker>` exists. Its `P.<field>` tensors then become the entry `P.weight`.
    marker: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]
    file_stem: ClassVar[str] = "model"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.settings: Mapping[str, Any] = config.get("quantization_config") or {}

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> Layer | None:
        """The layer that the stored tensor `key` marks as quantized, if any."""
        if key.rpartition(".")[2] != self.marker:
            return None
        stem = key.removesuffix(self.marker)
        return Layer(stem + "weight", {field: stored[stem + field] for field in self.fields if stem + field in stored})

    @abstractmethod
    def describe(self, layer: Layer) -> tuple[str, tuple[int, ...]]:
        """The format and the shape, padding included. It checks the fields' types and shapes, and precedes `read`."""

    def padding(self, layer: Layer) -> tuple[int, int]:
        """The multiples to which the outputs and the inputs were padded."""
        return 1, 1

    @abstractmethod
    def read(self, layer: Layer) -> "PackedTensor":
        """The untiled weight, in the shape that `describe` gave."""

    @abstractmethod
    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        """The stored tensors, under their full names, of an untiled weight on the CPU."""

    def obstacle(self, name: str, weight: "PackedTensor", biased: bool) -> str | None:
        """Why the ecosystem cannot hold this layer packed, if it cannot."""
        return None

    def write_extended(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        """Like `write` for a layer with an obstacle, in a form that only packweight reads."""
        raise PackweightError(f"{self.title} has no extended form; save without `extended`")

    def write_bias(self, bias: "Tensor") -> "Tensor":
        """The stored form of a quantized layer's bias."""
        return bias

    @abstractmethod
    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        """What config.json gains once every weight is written. `dense_layers` are the modules left in floats."""


def scheme_class(module: str) -> type[Scheme]:
    return importlib.import_module(f"{__package__}.{module}").SCHEME
