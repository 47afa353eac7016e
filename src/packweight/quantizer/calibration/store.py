"""Results on disk, so that they take no memory and outlive an interruption."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import torch

from packweight.errors import PackweightError

Value = TypeVar("Value")


class Store:
    """Tensors and plain containers of them under names. Each appears whole or not at all, and is mapped when read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def __getitem__(self, key: str) -> Any:
        try:
            return torch.load(self._path(key), mmap=True, weights_only=True)
        except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
            raise PackweightError(f"{self._path(key)} is damaged; delete {self.folder} to start afresh") from error

    def __setitem__(self, key: str, value: Any) -> None:
        unfinished = self._path(key).with_suffix(".partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with unfinished.open("wb") as file:
                torch.save(value, file)
            unfinished.replace(self._path(key))
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
            raise PackweightError(
                f"cannot write the calibration's files in {self.folder}: {error.__context__ or error}. "
                "They need about twice the size of the 16-bit model"
            ) from error

    def remember(self, key: str, compute: Callable[[], Value]) -> Value:
        if key not in self:
            self[key] = compute()
        return self[key]

    def discard(self, prefix: str) -> None:
        for path in self.folder.glob(quote(prefix, safe="") + "*"):
            path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{quote(key, safe='')}.pt"
