"""Fetches from a Hugging Face repository only the files of one checkpoint."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from packweight.checkpoints.folder.companions import companion_names
from packweight.checkpoints.selection import choose_gguf, description_names, refuse_lookalike, weight_names
from packweight.errors import PackweightError


def download(repo: str, tag: str | None, weights: bool, adapter: bool, **options: Any) -> Path:
    """The local GGUF file or folder. Without `weights`, a folder gets only its config and tokenizer."""

    def choose(names: list[str]) -> tuple[list[str], str]:
        stored, ggufs = weight_names(names, adapter), _ggufs(names)
        if not tag and (stored or not (ggufs or (weights and not adapter))):
            needed = [*description_names(names), *(stored + companion_names(names) if weights else [])]
            return list(dict.fromkeys(needed)), ""
        if not ggufs:
            refuse_lookalike(repo, names)
        wanted = choose_gguf(repo, ggufs, tag)
        return wanted, wanted[0]

    return _fetch(repo, choose, **options)


def download_gguf(repo: str, choose: Callable[[list[str]], str], **options: Any) -> Path:
    """The one that `choose` picks among the repository's GGUF files."""
    return _fetch(repo, lambda names: ([name := choose(_ggufs(names))], name), **options)


def _ggufs(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf")]


def _fetch(
    repo: str, choose: Callable[[list[str]], tuple[list[str], str]], subfolder: str = "", **options: Any
) -> Path:
    """`choose` gives the files that are needed, and the name to open."""
    try:
        prefix = f"{subfolder.strip('/')}/" if subfolder else ""
        listed, snapshot = _list_files(repo, options)
        wanted, opened = choose([name.removeprefix(prefix) for name in listed if name.startswith(prefix)])
        if snapshot is None:
            patterns = [glob.escape(prefix + name) for name in wanted]
            snapshot = Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns, **options))
        return snapshot / prefix / opened
    except PackweightError:
        raise
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise PackweightError(_explain(repo, error)) from error


def _list_files(repo: str, options: dict[str, Any]) -> tuple[list[str], Path | None]:
    """The repository's files; or, when the Hub is out of reach, those in the cache and their folder."""
    failure = None
    if not options.get("local_files_only"):
        try:
            access = {key: options.get(key) for key in ("revision", "token")}
            return huggingface_hub.list_repo_files(repo, **access), None
        except (errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:
            failure = error
    try:
        # Asking for no file keeps the client from refusing a snapshot that holds only some of them.
        cached: dict[str, Any] = options | {"local_files_only": True, "force_download": False, "ignore_patterns": "*"}
        snapshot = Path(huggingface_hub.snapshot_download(repo, **cached))
    except errors.LocalEntryNotFoundError as error:
        raise failure or error from None
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()], snapshot


def _explain(repo: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on the Hub, then run `hf auth login` or pass token="
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision; see its branches on the Hub"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{repo} is not a file, a folder or a Hub repository. If it is a private one, run `hf auth login`"
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return f"{repo} is not a file or a folder, and not in the Hub cache; go online to download it"
    cause = str(error).strip().partition("\n")[0]
    return f"{repo} is not a file or a folder, and could not be fetched from the Hub: {cause}"
