"""Memory for tiled weights, in huge pages where the system has them.

Generation streams every weight once a token, and with small pages a tenth of that time goes to page-table walks.
Most weights are smaller than a huge page, so they are laid side by side in larger mappings.
"""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packweight.formats.layout import ceil_div

_SMALLEST = 64 << 10
_SLAB_BYTES = 256 << 20  # of address space: only what is written takes memory


class _Slabs:
    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)  # another thread may have held the lock

    def reset(self) -> None:
        self._lock, self._used = threading.Lock(), 0
        self._current: weakref.ref[mmap.mmap] | None = None

    def take(self, size: int) -> tuple[mmap.mmap, int]:
        with self._lock:
            slab = self._current() if self._current else None
            if slab is None or self._used + size > len(slab):
                slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(OSError):  # a kernel built without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._current, self._used = weakref.ref(slab), 0
            self._used += size
            return slab, self._used - size


_slabs = _Slabs()


def weight_memory(shape: Sequence[int]) -> Tensor:
    """Uninitialised bytes, whose pages go back to the system when the tensor's storage dies."""
    count = math.prod(shape)
    if count < _SMALLEST or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(*shape, dtype=torch.uint8, device="cpu")
    size = ceil_div(count, mmap.PAGESIZE) * mmap.PAGESIZE
    slab, start = _slabs.take(size)
    owner = np.ndarray(tuple(shape), np.uint8, slab, start)
    weakref.finalize(owner, slab.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
    return torch.from_numpy(owner)


def return_freed_memory() -> None:
    """glibc keeps the holes that loading's temporary copies leave in its heap, which can be a tenth of the model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
