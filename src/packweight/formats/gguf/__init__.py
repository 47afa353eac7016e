"""GGUF's block types."""

import gguf
import torch
from torch import Tensor


def decode_blocks(name: str, blocks: Tensor) -> Tensor:
    """uint8 [n, block size] to float32 [n, block values]."""
    values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[name.upper()])
    return torch.from_numpy(values).to(blocks.device)
