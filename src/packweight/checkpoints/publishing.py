"""The one way in which a file or a folder is written: as a draft under a lock, which then takes the output's place."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import filelock

from packweight.checkpoints.paths import in_hub_cache, same_file, user_path
from packweight.errors import PackweightError

Identity = list[tuple[int, int]]


def identity_of(weights: Iterable[Path]) -> Identity:
    """Changes whenever these files do, and is empty if there are none."""
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, filter(Path.exists, weights))]


class Output:
    """A context manager for one file, to be written at `draft`. `path` changes only if the block ends without an error.

    While another run writes the same output, this one waits for it if `wait`, and is refused otherwise.
    """

    def __init__(self, path: str | os.PathLike[str], *, wait: bool = True) -> None:
        self.path = user_path(path)
        self.target = Path(os.path.realpath(self.path))  # a link is written through
        self._wait = wait
        if in_hub_cache(self.path) or in_hub_cache(self.target):
            raise PackweightError(
                f"{self.path} is in the Hub's cache, where other programs would take it for the published model; "
                "give a path outside it"
            )

    def __enter__(self) -> Self:
        self._undo = contextlib.ExitStack()
        try:
            self._start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._undo:
            try:
                if error is None:
                    self._publish()
            except OSError as failure:
                error = failure
        if isinstance(error, OSError):
            raise PackweightError(f"cannot write {self.path}, which is left as it was: {error}") from error

    def sibling(self, path: Path) -> "Output":
        """A further file of the same run."""
        return Output(path, wait=self._wait)

    def replaced_inputs(self, inputs: Iterable[Path]) -> list[Path]:
        """Those of `inputs` that publishing may replace."""
        return [file for file in inputs if same_file(file, self.target)]

    def identity(self) -> Identity:
        return identity_of([self.target])

    def draft_size(self) -> int:
        return sum(file.stat().st_size for file in (self.draft, *self.draft.rglob("*")) if file.is_file())

    def check_room(self, size: int) -> None:
        """Refuses at once what would otherwise fail after a long run."""
        total, _, free = shutil.disk_usage(self.draft.parent)
        if total and size > free:
            raise PackweightError(f"{self.path} takes {size:,} bytes or more, and its disk has {free:,} free")

    def _start(self) -> None:
        if self.target.is_dir():
            raise PackweightError(f"{self.path} is a folder; give a file name that ends in .gguf")
        if self.target.exists() and not self.target.is_file():
            raise PackweightError(f"{self.path} is a device or a pipe; give a regular file")
        self._claim(self.target.parent)
        self.draft.touch(0o600 if self.target.exists() else 0o666)

    def _publish(self) -> None:
        finish_file(self.draft, like=self.target)
        self.draft.replace(self.target)

    def _claim(self, folder: Path) -> None:
        """Takes the lock, and names a draft in `folder`. The name is fixed, so a killed run's draft is cleared."""
        for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
            missing.mkdir(exist_ok=True)
            self._undo.callback(_remove_if_empty, missing)
        name = hashlib.sha256(os.fsencode(self.target.name)).hexdigest()[:12]
        self.draft = folder / f"packweight-{name}.partial"
        self._undo.enter_context(exclusively(self.draft.with_suffix(".lock"), f"writing {self.path}", self._wait))
        self._undo.callback(self._remove_draft)
        self._remove_draft()

    def _remove_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.draft.unlink()


@contextlib.contextmanager
def exclusively(file: Path, work: str, wait: bool) -> Iterator[None]:
    """Holds the lock `file`, which the system releases if the process dies."""
    lock = filelock.FileLock(file, timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise PackweightError(f"another run is {work}; wait for it to end, or give another name") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()
        lock.release()


def finish_file(file: Path, like: Path | None) -> None:
    """Puts a draft on the disk, with the mode and the owner of the file that it replaces."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
    if like is not None and like.exists():
        old = like.stat()
        with contextlib.suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no owners
            os.chown(file, old.st_uid, old.st_gid)
        with contextlib.suppress(PermissionError):  # FAT and some network disks have no modes
            file.chmod(stat.S_IMODE(old.st_mode))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
