"""How an ecosystem spreads one quantized weight over several stored tensors, and what it adds to config.json.

The modules that define schemes import torch only inside `read` and `write`, so that describing a folder needs none.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from packweight.checkpoints.folder.files import StoredTensor
from packweight.errors import PackweightError
from packweight.formats.layout import Layout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from packweight.tensor import PackedTensor


@dataclass(frozen=True)
class StoredLayer:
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

    name: ClassVar[str]
    title: ClassVar[str]  # the ecosystem's name in messages
    formats: ClassVar[tuple[str, ...]] = ()  # those that it writes
    methods: ClassVar[tuple[str, ...]] = ()  # the values of `quant_method` that announce it
    needs_config: ClassVar[bool] = False  # it reads a folder only if so announced, and then no other scheme does
    # A layer P is quantized when `P.<marker>` exists. Its `P.<field>` tensors then become the entry `P.weight`.
    marker: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]
    flags: ClassVar[re.Pattern[str] | None] = None  # tensors that change no weight, and are left out
    strays: ClassVar[re.Pattern[str] | None] = None  # tensors that would change one, if no layer has claimed them
    is_out_by_in: ClassVar[bool] = False  # a packed weight is stored so, even if its module holds it transposed
    adds_zero_biases: ClassVar[bool] = False  # a layer without a bias may be stored with one of zeros
    file_stem: ClassVar[str] = "model"
    has_one_format: ClassVar[bool] = False  # for the whole folder
    holds_any_tensor: ClassVar[bool] = False  # whole and as it is held, whatever its format

    # What the ecosystem's runtime asks of a model's folder:
    packed_layers: ClassVar[tuple[str, ...] | None] = None  # the only classes of layer that it packs, if it has limits
    split_layers: ClassVar[tuple[str, ...]] = ()  # fused layers whose projections it reads apart
    llama_names: ClassVar[bool] = False  # it knows GPT-2's layers by Llama's names
    runs_in_transformers: ClassVar[bool] = False  # which replaces each linear layer that the config does not list
    weightless: ClassVar[tuple[str, ...]] = ()  # the formats whose layers have no `weight` while transformers loads
    runs_in_diffusers: ClassVar[bool] = False
    packs_experts: ClassVar[bool] = False  # transformers loads those that it can stack from single packed ones

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.settings: Mapping[str, Any] = config.get("quantization_config") or {}

    @classmethod
    def is_declared(cls, settings: Mapping[str, Any]) -> bool:
        return settings.get("quant_method") in cls.methods

    def check_settings(self) -> None:  # noqa: B027
        """Refuses the variants that it cannot read. For a declared scheme, this precedes `claim`."""

    def is_stray(self, key: str, dtype: str) -> bool:
        return bool(self.strays and self.strays.fullmatch(key))

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        """The layer that the stored tensor `key` marks as quantized, if any."""
        if key.rpartition(".")[2] != self.marker:
            return None
        stem = key.removesuffix(self.marker)
        return StoredLayer(
            stem + "weight", {field: stored[stem + field] for field in self.fields if stem + field in stored}
        )

    @abstractmethod
    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        """The format and the shape, padding included. It checks the fields' types and shapes, and precedes `read`."""

    def padding(self, layer: StoredLayer) -> tuple[int, int]:
        """The multiples to which the outputs and the inputs were padded."""
        return 1, 1

    @abstractmethod
    def read(self, layer: StoredLayer) -> "Tensor":
        """The untiled weight, in the shape that `describe` gave."""

    @classmethod
    def holds(cls, layouts: Collection[Layout]) -> bool:
        """Whether one folder can be written with all of these, given that one has a format of its own."""
        return True

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        """The stored tensors, under their full names, of an untiled weight on the CPU."""
        raise PackweightError(f"{self.title} folders are only read; use another format")

    def obstacle(self, name: str, weight: "PackedTensor", biased: bool) -> str | None:
        """Why the ecosystem cannot hold this layer packed, if it cannot."""
        return None

    def write_extended(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        """Like `write` for a layer with an obstacle, in a form that only packweight reads."""
        raise PackweightError(f"{self.title} has no extended form; save without `extended`")

    def write_bias(self, bias: "Tensor") -> "Tensor":
        """The stored form of a quantized layer's bias."""
        return bias

    @staticmethod
    def write_dense(tensor: "Tensor", dtype: "torch.dtype") -> "Tensor":
        """The stored form of a dense tensor of a model that computes with it in `dtype`."""
        return tensor

    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        """What config.json gains once every weight is written. `dense_layers` are the modules left in floats."""
        return {}
