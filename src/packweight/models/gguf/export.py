"""A model or a state dict as a GGUF file. Packed weights are written as they are."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from packweight.architectures import comfy
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.errors import PackweightError
from packweight.tensor import PackedTensor


def save_gguf(
    model_or_state: nn.Module | Mapping[str, Tensor], path: str | os.PathLike[str], tokenizer: object = None
) -> None:
    """A transformers model gets llama.cpp's names and keys. Anything else keeps its own names, as ComfyUI expects."""
    if hasattr(model_or_state, "all_tied_weights_keys") and hasattr(model_or_state, "config"):
        from packweight.models.gguf.export_model import save_model

        save_model(model_or_state, path, tokenizer)
        return
    if tokenizer is not None:
        raise PackweightError(f"cannot write {path}: a GGUF file holds a tokenizer only with a transformers model")
    is_module = isinstance(model_or_state, nn.Module)
    state = model_or_state.state_dict() if isinstance(model_or_state, nn.Module) else model_or_state
    family = comfy.family(list(map(str, state)))
    keys = getattr(model_or_state, "gguf_keys", comfy.keys(family))
    with GGUFWriter(path, keys) as writer:
        for name, tensor in state.items():
            widens = is_module and family and not isinstance(tensor, PackedTensor) and tensor.dtype == torch.bfloat16
            writer.add(name, tensor.float() if widens and comfy.needs_float32(name, tensor.shape) else tensor)
