"""Which files of a folder hold its weights."""

import re
from pathlib import Path, PurePosixPath, PureWindowsPath

from packweight.checkpoints.folder.files import read_json
from packweight.checkpoints.folder.swap import listed_names
from packweight.checkpoints.selection import refuse_lookalike
from packweight.errors import PackweightError

# The names that transformers, diffusers and ExLlamaV2 give to weights, in order of preference.
STANDARD_NAMES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "output.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
INDEX_SUFFIX = ".index.json"
_SHARD_NUMBER = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.)")
_NOT_WEIGHTS = ("adapter_model.", "training_args.", "optimizer.", "scheduler.", ".")


def unsharded_name(name: str) -> str:
    """ "model.safetensors" for itself, for each of its shards and for its index."""
    return _SHARD_NUMBER.sub("", name.removesuffix(INDEX_SUFFIX))


def weight_files(folder: Path, named: object = None) -> list[Path]:
    """`named` is the file or the index that the config asks for, if any.

    Another index is followed only if its files exist: EXL2 folders carry that of their source.
    """
    names = [name for name in listed_names(folder) if not name.startswith(_NOT_WEIGHTS)]
    if named is not None:
        if not isinstance(named, str) or named not in names:
            raise PackweightError(f"{folder} lacks {named!r:.80}, which its config.json names as transformers_weights")
        return [folder / name for name in (_indexed_files(folder / named) if named.endswith(INDEX_SUFFIX) else [named])]
    families: dict[str, list[str]] = {}
    for name in names:
        if name.endswith((".safetensors", ".bin")):
            families.setdefault(unsharded_name(name), []).append(name)
    missing: list[str] = []
    for standard in STANDARD_NAMES:
        if standard in names:
            return [folder / standard]
        indexed = _indexed_files(folder / (standard + INDEX_SUFFIX))
        absent = [name for name in indexed if not (folder / name).exists()]
        if indexed and not absent:
            return [folder / name for name in indexed]
        if standard in families:
            return _whole_family(folder, families[standard])
        if len(absent) < len(indexed):
            raise _incomplete(folder, absent[0])
        missing += absent
    for suffix in (".safetensors", ".bin"):
        if found := [members for family, members in families.items() if family.endswith(suffix)]:
            return [file for members in found for file in _whole_family(folder, members)]
    if missing:
        raise _incomplete(folder, missing[0])
    refuse_lookalike(folder, names)
    raise PackweightError(f"{folder} holds no .safetensors or .bin weights; give the folder or the file that does")


def _indexed_files(index: Path) -> list[str]:
    entries = read_json(index).get("weight_map", {})
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries.values()):
        raise PackweightError(f"{index} does not map tensors to file names; repair or delete it")
    names = sorted(set(entries.values()))
    for name in names:  # links are followed, as the Hub's cache is made of them
        if "\0" in name or any(
            path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))
        ):
            raise PackweightError(f"{index} names {name!r}, which is outside its folder; repair or delete the index")
    return names


def _whole_family(folder: Path, names: list[str]) -> list[Path]:
    numbers = [match for name in names if (match := _SHARD_NUMBER.search(name))]
    if numbers:
        first, present = numbers[0], {int(match[1]) for match in numbers}
        if len({int(match[2]) for match in numbers}) > 1:
            raise PackweightError(f"{folder} mixes the shards of several checkpoints; delete those that are left over")
        for number in range(min(1, *present), int(first[2]) + min(1, *present)):
            if number not in present:
                raise _incomplete(folder, _SHARD_NUMBER.sub(f"-{number:0{len(first[1])}}-of-{first[2]}", first.string))
    return [folder / name for name in names]


def _incomplete(folder: Path, name: str) -> PackweightError:
    return PackweightError(f"{folder} is incomplete: the shard {name} is missing; fetch it again")
