"""What the writers of both containers share while a checkpoint streams through them."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from packweight.architectures.matrices import EMBEDDING
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.tensor import PackedTensor

if TYPE_CHECKING:
    from packweight.quantizer.calibration.study import Study

Tensors = Iterable[tuple[str, Tensor]]
# Told the stage, how many of its steps are done, and how many there are.
Report = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """Reports to nobody."""


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    format: str
    bits: float | None = None
    study: "Study | None" = None
    report: Report = silent


def is_transformers(checkpoint: Checkpoint) -> bool:
    if isinstance(checkpoint, GGUFCheckpoint):
        return EMBEDDING in checkpoint.tensors or "model_type" in str(checkpoint.metadata.get("config"))
    return "model_type" in checkpoint.metadata


def stored_tensors(checkpoint: Checkpoint, names: dict[str, str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, or those in `names` under their new names. Its pages are released when the next is asked for."""
    for name, new_name in (names or {name: name for name in checkpoint.tensors}).items():
        yield new_name, checkpoint.read(name)
        checkpoint.release(name)


def reported(
    tensors: Tensors, checkpoint: Checkpoint, report: Report, stage: str = "quantizing"
) -> Iterator[tuple[str, Tensor]]:
    done, total = 0, sum(math.prod(info.shape) for info in checkpoint.tensors.values())
    report(stage, 0, 100)
    for name, tensor in tensors:
        yield name, tensor
        done += tensor.numel()
        report(stage, min(100 * done // max(total, 1), 100), 100)
    report(stage, 100, 100)


@contextlib.contextmanager
def blaming(checkpoint: Checkpoint, name: str) -> Iterator[None]:
    try:
        yield
    except PackweightError as error:
        raise PackweightError(f"{checkpoint.path}: tensor {name!r}: {error}. Nothing was written") from error


def warn_of_no_matrix(checkpoint: Checkpoint) -> None:
    warnings.warn(
        f"nothing in {checkpoint.path} was quantized: that takes a matrix of more than 1024 values whose name ends in "
        ".weight and, in a diffusion model, that lies in a block",
        stacklevel=2,
    )


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The finite values of a tensor. Without `dtype`, a packed or 8-bit one gives float32."""
    if isinstance(tensor, PackedTensor):
        tensor = tensor.dequantize(torch.float32)
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    tensor = tensor if tensor.dtype in FLOAT_TYPES.values() else tensor.float()
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        raise PackweightError("it holds NaN or infinity; repair the source, or fetch it again")
    if not extremes.to(dtype or tensor.dtype).isfinite().all():
        raise PackweightError(f"its values overflow {dtype}; use bf16")
    return tensor.to(dtype or tensor.dtype)
