"""Replaces several files of a folder in one step, so that a kill leaves all the old ones or all the new.

    folder/NAME -> .packweight-swap/current/NAME        current -> old, and then -> new

Each name first becomes a link that leads to its old file, or to nothing. One rename then turns `current` to the new
files, and they are moved into place. The folder itself stays, as it may be a mount point or a working directory.
"""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

SWAP = ".packweight-swap"


def files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def listed_names(folder: Path) -> list[str]:
    """The folder's entries, less the links that a killed swap left to files that the current model does not have."""
    return sorted(path.name for path in folder.iterdir() if not _is_swap_link(path) or path.exists())


def swap(folder: Path, draft: Path, old: Collection[str], last: Collection[str]) -> None:
    """The files of `draft` take the place of those named `old`. Without links, the `last` go first and come last."""
    work = folder / SWAP
    new = files_under(draft)
    try:
        (work / "old").mkdir(parents=True)
        draft.rename(work / "new")
        if _link_old_files(folder, old):
            for name in dict.fromkeys([*old, *new]):
                _point(folder / name, os.path.relpath(work / "current" / name, (folder / name).parent), work)
            _point(work / "current", "new", work)
        else:
            _move_in_order(folder, sorted(old, key=last.__contains__), sorted(new, key=last.__contains__))
    except BaseException:
        settle(folder)
        raise
    with contextlib.suppress(OSError):  # the new files are in effect, and the next save tidies up
        settle(folder)


def settle(folder: Path) -> None:
    """Ends a swap, however far it came: the side that is in effect becomes plain files again."""
    work = folder / SWAP
    if not work.exists():
        return
    if any(path.is_symlink() for path in (work, work / "old", work / "new")):
        raise OSError(f"{work} leads out of its folder; delete it")
    if (work / "moving").exists():
        _undo_moves(folder)
    for name in dict.fromkeys(files_under(work / "old") + files_under(work / "new")):
        if _is_swap_link(link := folder / name):
            if link.exists():
                (work / "current" / name).replace(link)
            else:
                link.unlink()
        for parent in list(Path(name).parents)[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()
    shutil.rmtree(work)


def _is_swap_link(path: Path) -> bool:
    return path.is_symlink() and SWAP in path.readlink().parts


def _point(link: Path, destination: str, work: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    (work / "link").symlink_to(destination)
    (work / "link").replace(link)


def _link_old_files(folder: Path, names: Collection[str]) -> bool:
    """False on a file system without links."""
    work = folder / SWAP
    try:
        (work / "current").symlink_to("old", target_is_directory=True)
        for name in names:
            (twin := work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).is_symlink():
                twin.symlink_to(os.path.realpath(folder / name))
            else:
                twin.hardlink_to(folder / name)
    except OSError:
        shutil.rmtree(work / "old")
        return False
    return True


def _move_in_order(folder: Path, old: list[str], new: list[str]) -> None:
    """In between the folder has no weights, so it is never taken for a model. `moving` lists the names that are new."""
    work = folder / SWAP
    (work / "moving").write_text("\n".join(name for name in new if name not in old), encoding="utf-8")
    moves = [(folder / name, work / "old" / name) for name in reversed(old)]
    for source, destination in moves + [(work / "new" / name, folder / name) for name in new]:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.replace(destination)
    (work / "moving").unlink()


def _undo_moves(folder: Path) -> None:
    work = folder / SWAP
    for name in (work / "moving").read_text(encoding="utf-8").splitlines():
        if (folder / name).resolve().is_relative_to(folder):
            (folder / name).unlink(missing_ok=True)
    for name in files_under(work / "old"):
        (work / "old" / name).replace(folder / name)
