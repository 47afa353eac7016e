"""From what the user names to an open checkpoint. The content decides what a file is, never its name."""

import os
import re
from pathlib import Path
from typing import Any, TypedDict

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.folder.files import PYTORCH_STARTS
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.gguf.header import MAGIC
from packweight.checkpoints.selection import choose_gguf, refuse_lookalike, weight_names
from packweight.errors import PackweightError

Source = str | os.PathLike[str]


class HubOptions(TypedDict, total=False):
    revision: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool
    force_download: bool
    subfolder: str


HUB_OPTIONS = tuple(HubOptions.__annotations__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_URL = re.compile(r"(https?|hf):/")  # a Path keeps one of the two slashes
_HUB_PAGE = re.compile(r"(huggingface|hf)\.co/(?P<repo>[\w.-]+/[\w.-]+)(/(blob|resolve)/[^/]+/(?P<file>[^?#]+\.gguf))?")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth")
_SNIFFED_BYTES = 512


def open_checkpoint(source: Source, **hub: Any) -> Checkpoint:
    path = locate(source, **hub)
    if not path.is_dir():
        start = _first_bytes(path)
        if start.startswith(MAGIC):
            return GGUFCheckpoint(path)
        is_safetensors = start[4:9] == b"\0\0\0\0{"  # a 64-bit length, then JSON
        if not is_safetensors and not start.startswith(PYTORCH_STARTS):
            raise PackweightError(f"{path} {_what_else(start)}")
    return FolderCheckpoint(path)


def locate(source: Source, *, weights: bool = True, adapter: bool = False, **hub: Any) -> Path:
    """The local file or folder, downloaded if need be. Without `weights`, a folder need not have any.

    With `adapter`, the weights that are looked for are peft's, even where a model's lie beside them.
    """
    if unknown := [option for option in hub if option not in HUB_OPTIONS]:
        raise PackweightError(f"unknown option {unknown[0]!r}; the Hub options are {', '.join(HUB_OPTIONS)}")
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise PackweightError(f"the source should be a file, a folder or a Hub id, not {source!r:.80}")
    hub = {option: value for option, value in hub.items() if value is not None}
    name, tag = split_tag(source)
    if os.path.lexists(name):
        path = Path(name)
        if path.is_dir():
            return _search_folder(path / hub.get("subfolder", ""), tag, weights and not adapter, adapter)
        if not tag:
            return path
    elif isinstance(source, str) and _HUB_ID.fullmatch(name) and (tag or not name.endswith(_FILE_SUFFIXES)):
        from packweight.checkpoints.hub import download

        return download(name, tag, weights, adapter, **hub)
    raise PackweightError(
        f"{os.fspath(source)} does not exist. A source is a file, a folder, a Hub id such as owner/repo, "
        "or owner/repo:Q4_K_M for one GGUF file of a repository"
    )


def split_tag(source: Source) -> tuple[str, str | None]:
    """The file, folder or Hub id, and the tag that picks one of its GGUF files."""
    name = os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if _URL.match(name):
        raise PackweightError(f"a source is a file, a folder or a Hub id, not a URL; {_instead_of_url(name)}")
    if os.path.lexists(name) or ":" not in os.path.splitdrive(name)[1]:
        return name, None
    name, _, tag = name.rpartition(":")
    return name, tag


def gguf_names(folder: Path) -> list[str]:
    try:
        # Repositories keep the shards of each large quantization in a folder of its own.
        files = [*folder.iterdir(), *folder.glob("*/*.gguf")]
        return [path.relative_to(folder).as_posix() for path in files if path.is_file() and _may_be_gguf(path)]
    except OSError as error:
        raise PackweightError(f"{folder} cannot be opened: {error.strerror}") from error


def is_gguf(path: Path) -> bool:
    return not path.is_dir() and _first_bytes(path).startswith(MAGIC)


def _instead_of_url(url: str) -> str:
    page = _HUB_PAGE.search(url)
    if not page:
        return "download the file, or give owner/repo or owner/repo:FILE"
    return f"give {page['repo']}:{page['file']}" if page["file"] else f"give {page['repo']}"


def _search_folder(folder: Path, tag: str | None, weights: bool, adapter: bool) -> Path:
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise PackweightError(f"{folder} cannot be opened: {error.strerror}") from error
    if not tag and weight_names(names, adapter):
        return folder
    ggufs = gguf_names(folder)
    if not ggufs and not tag and (not weights or any(name.endswith((".bin", ".index.json")) for name in names)):
        return folder
    if not ggufs:
        refuse_lookalike(folder, names)
    return folder / choose_gguf(str(folder), ggufs, tag)[0]


def _may_be_gguf(path: Path) -> bool:
    # The name counts as well, so that a failed download is explained and not overlooked.
    return path.suffix.lower() == ".gguf" or (os.access(path, os.R_OK) and _first_bytes(path).startswith(MAGIC))


def _first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise PackweightError(f"{path} is not a regular file: it may be a broken link or a pipe")
    try:
        with path.open("rb") as file:
            return file.read(_SNIFFED_BYTES)
    except OSError as error:
        raise PackweightError(f"{path} cannot be opened: {error.strerror}") from error


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty; download it again"
    if MAGIC.startswith(start):
        return "is truncated; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; run `git lfs pull`, or give the Hub id in place of the path"
    if re.search(rb"<(!doctype html|html|head|body)", start, re.IGNORECASE):
        return "is an HTML page, not the weights; download the file itself (a Hub link with /resolve/, not /blob/)"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the GGML format that preceded GGUF; use a GGUF file of this model"
    return f"is not a GGUF, safetensors or PyTorch file: it starts with {start[:16]!r}. Check the path or the download"
