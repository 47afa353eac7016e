"""Encoders for GGUF's types."""

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.formats.decode import STORED_FLOATS
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix


def encode(weight: Tensor, name: str, *, importance: Tensor | None = None) -> PackedMatrix:
    layout = Layout(name, name, weight.shape[-1])
    padded = F.pad(weight, (0, layout.stored_columns - layout.columns))
    if name in FLOAT_BLOCKS:
        rows = padded.to(STORED_FLOATS[name]).contiguous().view(torch.uint8)
    else:
        rows = torch.from_numpy(gguf.quantize(padded.float().cpu().numpy(), gguf.GGMLQuantizationType[name.upper()]))
    return PackedMatrix(layout, rows.to(weight.device))


def check_writable(name: str) -> None:
    pass
