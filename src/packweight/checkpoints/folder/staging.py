"""Putting a finished checkpoint in place, so that a failure leaves what was there before."""

import os
import shutil
import uuid
from pathlib import Path

from packweight.checkpoints.folder.shards import INDEX_SUFFIX, STANDARD_NAMES, unsharded_name


def new_staging_folder(target: Path) -> Path:
    """A hidden folder on the same file system as `target`, which may be a mount point."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = (target if target.is_dir() else target.parent) / f".packweight-{uuid.uuid4().hex[:12]}.partial"
    staging.mkdir()
    return staging


def publish(staging: Path, target: Path) -> None:
    """In an existing folder, replaces the weights and the files of the same names, and leaves the rest."""
    if not target.exists():
        staging.rename(target)
        return
    new = sorted((path.name for path in staging.iterdir()), key=_makes_it_loadable)
    old = [path.name for path in target.iterdir() if path.name in new or unsharded_name(path.name) in STANDARD_NAMES]
    backup = target / staging.with_suffix(".previous").name
    backup.mkdir()
    moves = [(target / name, backup / name) for name in sorted(old, key=_makes_it_loadable, reverse=True)]
    moves += [(staging / name, target / name) for name in new]
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                destination.rename(source)
        backup.rmdir()
        raise
    shutil.rmtree(backup)
    staging.rmdir()


def _makes_it_loadable(name: str) -> tuple[bool, bool]:
    """Weights arrive last and leave first, so that they are never seen with another checkpoint's config."""
    return unsharded_name(name) in STANDARD_NAMES, name.endswith(INDEX_SUFFIX)
