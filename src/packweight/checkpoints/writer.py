"""What the writers of every container share."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.host import on_cpu

COPY_BYTES = 1 << 24


class Writer(ABC):
    """A context manager that takes one tensor at a time. `path` changes only if the block ends without an exception."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __enter__(self) -> Self:
        with self._writing():
            self._start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                with self._writing():
                    self._finish()
        finally:
            self._clean_up()

    @abstractmethod
    def _start(self) -> None:
        """Makes a temporary place on the file system of `path`."""

    @abstractmethod
    def _finish(self) -> None:
        """Completes the checkpoint and moves it to `path`."""

    @abstractmethod
    def _clean_up(self) -> None:
        """Removes whatever is left in the temporary place."""

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with on_cpu():
                yield
        except OSError as error:
            raise PackweightError(f"cannot write {self.path}, which is left as it was: {error}") from error

    @contextlib.contextmanager
    def _adding(self, name: str, tensor: Tensor) -> Iterator[None]:
        """Refuses what no container can hold, and names the tensor in any error of the block."""
        with self._writing():
            try:
                if not isinstance(name, str) or not isinstance(tensor, Tensor):
                    found = f"{type(name).__name__} to {type(tensor).__name__}"
                    raise PackweightError(f"a state maps strings to tensors, not {found}")
                if tensor.is_meta:
                    raise PackweightError("it is on the meta device and has no values; load or un-offload it first")
                yield
            except PackweightError as error:
                raise PackweightError(f"cannot save tensor {name!r} in {self.path}: {error}") from error


def write_values(file: BinaryIO, tensor: Tensor) -> None:
    """The bytes of a dense tensor, in the order of its indices."""
    if tensor.numel():
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])  # one value may have any stride
        file.write(flat.view(torch.uint8).numpy().data)
