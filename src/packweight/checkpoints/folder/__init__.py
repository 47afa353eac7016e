"""Folders of safetensors or `.bin` files, dense or quantized. scheme.py lists the ways."""

from packweight.checkpoints.folder.reading import FolderCheckpoint

__all__ = ["FolderCheckpoint"]
