"""Parameters that a GGUF file holds as several tensors. `names` are the file's, in the order of the record."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.matrices import LATENT_KEYS
from packweight.formats.planar import FLOAT_TYPES
from packweight.models.parameters import pack_floats
from packweight.tensor import PackedTensor


def join(names: Sequence[str], pieces: list[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    if names[0].endswith(LATENT_KEYS):
        keys, values = pieces
        return _stacked([_transposed(keys), values], dim=1).flatten(0, 1)
    return _stacked(pieces, _row_dim(names[0]))


def split(names: Sequence[str], tensor: Tensor, config: Any) -> Sequence[Tensor]:
    if len(names) == 1:
        return (tensor,)
    if names[0].endswith(LATENT_KEYS):
        by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return _transposed(keys), values
    if names[-1].endswith("attn_gate.weight"):
        gates = config.linear_num_value_heads * config.linear_value_head_dim
        # Reordering a weight of two types leaves many parts, which `cat` joins.
        return [torch.cat([piece]) for piece in tensor.split([len(tensor) - gates, gates])]
    return tensor.chunk(len(names), _row_dim(names[0]))


def _row_dim(name: str) -> int:
    return 1 if "_exps." in name else 0


def _stacked(pieces: list[Tensor], dim: int) -> Tensor:
    if any(isinstance(piece, PackedTensor) for piece in pieces):
        pieces = [piece if isinstance(piece, PackedTensor) else pack_floats(piece) for piece in pieces]
    return torch.cat(pieces, dim)


def _transposed(keys: Tensor) -> Tensor:
    """Blocks cannot turn with the matrix, so it is decoded, without rounding."""
    if isinstance(keys, PackedTensor):
        keys = keys.dequantize(FLOAT_TYPES.get(keys.format, torch.float32))
    return keys.mT.contiguous()
