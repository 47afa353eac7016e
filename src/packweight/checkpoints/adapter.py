"""The files of a saved adapter: a folder that peft wrote, or a GGUF LoRA."""

from pathlib import Path
from typing import Any

from packweight.checkpoints.folder.companions import TOKENIZER, companions_in
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from packweight.checkpoints.source import Source, is_gguf, locate
from packweight.errors import PackweightError

LORA_TYPES = ("f16", "bf16", "f32", "q8_0")  # those in which a GGUF LoRA is written


def locate_adapter(source: Source, **hub: Any) -> Path:
    """The file that holds an adapter's tensors, downloaded if need be. peft's has its config beside it."""
    path = locate(source, adapter=True, **hub)
    if path.is_dir():
        path = next((path / name for name in ADAPTER_WEIGHTS if (path / name).is_file()), path)
    if path.is_dir() or not (is_adapter(path) if is_gguf(path) else path.with_name(ADAPTER_CONFIG).is_file()):
        raise PackweightError(
            f"{source} is no adapter: that is a folder with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}, or a GGUF LoRA"
        )
    return path


def is_adapter(path: Path) -> bool:
    """Whether a local source is an adapter, and no model."""
    if path.is_dir():
        return (path / ADAPTER_CONFIG).is_file() and not (path / "config.json").exists()
    if is_gguf(path):
        return GGUFCheckpoint(path).metadata.get("general.type") == "adapter"
    beside_config = path.with_name(ADAPTER_CONFIG).is_file() and is_adapter(path.parent)
    return path.name in ADAPTER_WEIGHTS or beside_config


def adapter_files(file: Path) -> list[Path]:
    """All that is read of the adapter whose tensors are in `file`."""
    if is_gguf(file):
        return [file]
    return [file, *(file.parent / name for name in (ADAPTER_CONFIG, *companions_in(file.parent)))]


def tokenizer_files(file: Path) -> list[str]:
    """The names of those that hold its tokenizer or chat templates."""
    return [] if is_gguf(file) else [name for name in companions_in(file.parent) if TOKENIZER.fullmatch(name)]
