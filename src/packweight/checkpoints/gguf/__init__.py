"""GGUF files. Opening one reads only headers and does not import torch."""

from packweight.checkpoints.gguf.checkpoint import GGUFCheckpoint

__all__ = ["GGUFCheckpoint"]
