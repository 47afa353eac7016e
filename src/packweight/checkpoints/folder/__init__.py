"""Folders of safetensors or `.bin` files, dense or quantized by bitsandbytes, ChatGLM, HIGGS or EXL2."""

from packweight.checkpoints.folder.reading import FolderCheckpoint

__all__ = ["FolderCheckpoint"]
