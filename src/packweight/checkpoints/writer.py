"""What the writers of every container share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.host import on_cpu


@contextlib.contextmanager
def saving_tensor(path: Path, name: str, tensor: Tensor) -> Iterator[None]:
    """Names the tensor in any error of the block."""
    try:
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            found = f"{type(name).__name__} to {type(tensor).__name__}"
            raise PackweightError(f"a state maps strings to tensors, not {found}")
        with on_cpu():
            yield
    except PackweightError as error:
        raise PackweightError(f"cannot save tensor {name!r} in {path}: {error}") from error


def require_values(tensor: Tensor) -> None:
    if tensor.is_meta:
        raise PackweightError("it is on the meta device and has no values; load or un-offload it first")


def write_values(file: BinaryIO, tensor: Tensor) -> None:
    """The bytes of a dense tensor, in the order of its indices."""
    if tensor.numel():
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])  # one value may have any stride
        file.write(flat.view(torch.uint8).numpy().data)
