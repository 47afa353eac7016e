"""compressed-tensors, the layout of llm-compressor and vLLM."""

from packweight.checkpoints.folder.compressed_tensors.scheme import CompressedTensors

__all__ = ["CompressedTensors"]
