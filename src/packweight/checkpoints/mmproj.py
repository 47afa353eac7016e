"""Finds the file that holds a GGUF model's vision tower."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.gguf.checkpoint import SHARD_NAME
from packweight.checkpoints.source import Source, gguf_names, is_gguf, locate, split_tag
from packweight.errors import PackweightError

Mmproj = Source | bool | None

_TYPE = re.compile(r"(^|[-._])(ud-|i1-)?([it]?q\d_\w+|b?fp?(16|32)|mxfp4\w*)(?=$|[-._])")
# A tower is small, and loses more to quantizing than a language model does.
_PREFERRED = ("f16", "bf16", "f32", "q8_0")


def mmproj_beside(path: Path) -> Path:
    """The name under which a model's tower is written."""
    return path.with_name(f"mmproj-{path.name}")


def locate_mmproj(source: Source, path: Path, mmproj: Mmproj, **hub: Any) -> Path | None:
    """The file with the tower of `source`, which lies at `path`. None where no other checkpoint is needed.

    `mmproj` names a file, or a folder or Hub repository to look in. True looks in and beside the source.
    """
    if mmproj is None or mmproj is False:
        return None
    if not isinstance(mmproj, bool | str | os.PathLike):
        raise PackweightError(f"mmproj= takes a file, a folder, a Hub id or True, not {mmproj!r:.80}")
    text = GGUFCheckpoint(path) if is_gguf(path) else None
    if text is None or "token_embd.weight" not in text.tensors:
        if mmproj is not True:
            raise PackweightError(f"an mmproj file goes with a language model in llama.cpp's form, and {path} is none")
        return None
    if not isinstance(mmproj, bool):
        name, tag = split_tag(mmproj)
        access = {option: value for option, value in hub.items() if option not in ("revision", "subfolder")}
        access = hub if name == split_tag(source)[0] else access
        if (tag and _is_mmproj(tag)) or not _is_repository(mmproj):
            found = locate(mmproj, **access)
        else:
            found = _search(name, path, tag, access)
        if not is_gguf(found):
            raise PackweightError(
                f"{found} is not a GGUF file, so it is no mmproj file; check the path or the download"
            )
        return found
    if any(name.startswith("v.") for name in text.tensors):  # Ollama's
        return text.path
    return _search(split_tag(source)[0], path, None, hub) if _is_repository(source) else _search_beside(path)


def _is_repository(source: Source) -> bool:
    """A folder or a Hub id, whose files are taken to be of one model."""
    name, tag = split_tag(source)
    if os.path.lexists(name):
        return Path(name).is_dir()
    return isinstance(source, str) and bool(tag or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", name))


def _search(repository: str, text: Path, tag: str | None, hub: dict[str, Any]) -> Path:
    def choose(names: list[str]) -> str:
        tagged = [name for name in names if not tag or _type_of(name) == tag.lower()]
        return choose_mmproj(f"{repository}:{tag}" if tag else repository, tagged, text.name)

    if Path(repository).is_dir():
        folder = Path(repository, hub.get("subfolder") or "")
        return folder / choose(gguf_names(folder))
    from packweight.checkpoints.hub import download_gguf

    return download_gguf(repository, choose, **{name: value for name, value in hub.items() if value is not None})


def _search_beside(text: Path) -> Path:
    """A folder of downloads holds many models, and a tower that fits one may have been trained with another."""
    names = [name for name in gguf_names(text.parent) if "/" not in name]
    chosen = choose_mmproj(f"the folder of {text}", names, text.name)
    others = {_model_of(name) for name in names if not _is_mmproj(name)} - {_model_of(text.name)}
    if others and _model_of(chosen) != _model_of(text.name):
        raise PackweightError(
            f"the folder of {text} holds several models, and the name of {chosen} does not say that it belongs to "
            "this one; give it as mmproj= or --mmproj if it does"
        )
    return text.with_name(chosen)


def choose_mmproj(place: str, names: list[str], text: str) -> str:
    """Among the files `names`, the tower for the language model in the file `text`."""
    towers = sorted(name for name in names if _is_mmproj(name))
    if not towers:
        raise PackweightError(
            f"{place} has no mmproj file, so the model takes no images; if it has a vision tower, give its file as "
            "mmproj= or --mmproj"
        )
    towers = (
        [name for name in towers if PurePosixPath(name).name == mmproj_beside(Path(text)).name]
        or [name for name in towers if _model_of(name) == _model_of(text)]
        or towers
    )
    if len(set(map(_model_of, towers))) > 1:
        raise PackweightError(
            f"{place} holds the towers of several models; give one as mmproj= or --mmproj: {', '.join(towers)}"
        )
    return min(towers, key=lambda name: [*_PREFERRED, _type_of(name)].index(_type_of(name)))


def _is_mmproj(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def _stem(name: str) -> str:
    shard = SHARD_NAME.fullmatch(name := PurePosixPath(name).name.lower())
    return shard["stem"] if shard else name.removesuffix(".gguf")


def _type_of(name: str) -> str:
    found = _TYPE.search(_stem(name))
    return found[3].replace("fp16", "f16").replace("fp32", "f32") if found else ""


def _model_of(name: str) -> str:
    """What a file's name says beside its type."""
    return re.sub(r"mmproj|[-._ ]", "", _TYPE.sub("", _stem(name)))
