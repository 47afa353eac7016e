"""The tokenizer that belongs to a checkpoint."""

from typing import Any

from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.source import Source, locate, open_checkpoint
from packweight.models.folder.tokenizer import read_tokenizer as read_from_folder
from packweight.models.gguf.tokenizer import read_tokenizer as read_from_gguf


def load_tokenizer(source: Source, **hub: Any) -> Any:
    """A transformers tokenizer, with its special tokens and chat template. No code of the checkpoint's is run."""
    path = locate(source, weights=False, **hub)
    if path.is_dir():
        return read_from_folder(path)
    checkpoint = open_checkpoint(path)
    return read_from_gguf(checkpoint) if isinstance(checkpoint, GGUFCheckpoint) else read_from_folder(path.parent)
