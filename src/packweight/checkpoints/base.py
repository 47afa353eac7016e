"""What every container offers. Describing a checkpoint reads only its headers and needs no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TensorInfo:
    format: str  # a packed format, or a plain type such as "f32", "bf16" or "i32"
    shape: tuple[int, ...]  # logical, in PyTorch's order
    nbytes: int  # in the file, scales and tables included


class Checkpoint(ABC):
    path: Path
    # The keys of a GGUF file, or a folder's config.json.
    metadata: dict[str, Any]
    # The several stored tensors of a quantized layer P are the one entry "P.weight".
    tensors: dict[str, TensorInfo]

    @abstractmethod
    def read(self, name: str) -> "Tensor":
        """One tensor: a PackedTensor if it is quantized. It may map the file, copy-on-write."""

    def release(self, name: str) -> None:  # noqa: B027
        """Tells the system that the file's pages behind `name` need not stay in memory, once a copy has been made."""
