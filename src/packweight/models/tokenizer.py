"""The tokenizer that belongs to a checkpoint."""

from typing import Any

from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.source import Source, open_checkpoint


def load_tokenizer(source: Source, **hub: Any) -> Any:
    """A transformers tokenizer, with its special tokens and chat template. No code of the checkpoint's is run."""
    checkpoint = open_checkpoint(source, **hub)
    if isinstance(checkpoint, GGUFCheckpoint):
        from packweight.models.gguf.tokenizer import read_tokenizer
    else:
        from packweight.models.folder import read_tokenizer
    return read_tokenizer(checkpoint)
