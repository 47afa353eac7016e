"""GGUF files as another reader sees them."""

import gguf
import torch

import packweight as pw


def as_dense(tensor):
    return tensor.dequantize(torch.float32) if isinstance(tensor, pw.PackedTensor) else tensor.float()


def contents(path):
    """What the gguf package finds: every key with its types, and every tensor's type and bytes."""
    reader = gguf.GGUFReader(path)
    keys = {name: (field.types, field.contents()) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    return keys, {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors}
