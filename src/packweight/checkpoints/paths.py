"""Paths as users give them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def in_hub_cache(path: Path) -> bool:
    places = (path.absolute(), *path.absolute().parents)
    return any(each.name in ("snapshots", "blobs") and each.parent.name.startswith("models--") for each in places)


def same_file(one: Path, other: Path) -> bool:
    """Whether two names, which need not exist, lead to one place."""
    return one.samefile(other) if one.exists() and other.exists() else os.path.realpath(one) == os.path.realpath(other)
