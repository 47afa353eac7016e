"""The tokenizer that belongs to a checkpoint."""

from pathlib import Path
from typing import Any, Unpack

from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.source import HubOptions, Source, locate, open_checkpoint
from packweight.errors import PackweightError
from packweight.models.folder.tokenizer import has_tokenizer as folder_has_tokenizer
from packweight.models.folder.tokenizer import read_tokenizer as read_from_folder
from packweight.models.gguf.tokenizer import has_tokenizer as gguf_has_tokenizer
from packweight.models.gguf.tokenizer import read_tokenizer as read_from_gguf


def load_tokenizer(source: Source, **hub: Unpack[HubOptions]) -> Any:
    """A transformers tokenizer, with its special tokens and chat template. No code of the checkpoint's is run.

    Args:
        source: A checkpoint, as for `from_pretrained`.
        hub: The Hub's options.

    Example:
        >>> ids = pw.load_tokenizer("model.gguf")("Hello").input_ids
    """
    holder = _holder(locate(source, weights=False, **hub))
    return read_from_folder(holder) if isinstance(holder, Path) else read_from_gguf(holder)


def find_tokenizer(source: Source) -> Any:
    """The tokenizer that lies with a model's source, or None if there is none. A broken one raises."""
    try:
        path = locate(source, weights=False, local_files_only=True)
    except PackweightError:  # the model was built in memory, or its source is gone
        return None
    holder = _holder(path)
    if isinstance(holder, Path):
        return read_from_folder(holder) if folder_has_tokenizer(holder) else None
    return read_from_gguf(holder) if gguf_has_tokenizer(holder.metadata) else None


def _holder(path: Path) -> Path | GGUFCheckpoint:
    """The folder or the GGUF file in which to look."""
    if path.is_dir():
        return path
    checkpoint = open_checkpoint(path)
    return checkpoint if isinstance(checkpoint, GGUFCheckpoint) else path.parent
