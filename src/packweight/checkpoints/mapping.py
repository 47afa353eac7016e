"""Files mapped copy-on-write: a tensor can lie in one, and a write to that tensor never reaches the disk."""

import mmap
import sys
from pathlib import Path

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named only from Python 3.13


def map_file(path: Path) -> mmap.mmap:
    """Tensors refer to the mapping, which closes when the last of them goes."""
    with path.open("rb") as file:
        if sys.platform == "linux":  # which without NORESERVE refuses a private mapping that is larger than memory
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Only whole pages: those at either end are shared with neighbours, which may have been written to."""
    first = start + -start % mmap.PAGESIZE
    stop = min(start + size, len(mapping)) // mmap.PAGESIZE * mmap.PAGESIZE
    if stop > first and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, first, stop - first)
