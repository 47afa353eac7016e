"""One forward pass through the C++ stack, with the stock embedding and rotary modules around it."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from packweight.kernels import COMPUTE_DTYPES
from packweight.kernels.decoder_stack import Cache, DecoderStack
from packweight.models.fused.cache import half_layers, is_served, new_buffer
from packweight.models.fused.describe import rotary_kinds
from packweight.models.fused.families import FAMILIES


def run(
    decoder: Any,
    stack: DecoderStack,
    ids: Tensor | None,
    embeddings: Tensor | None,
    mask: Tensor | None,
    positions: Tensor | None,
    cache: Any,
    use_cache: bool,
    cache_name: str,
) -> Any:
    """None for inputs that the stock method has to serve, or to refuse."""
    if ids is not None:
        shape = ids.shape if embeddings is None else ()
    else:
        shape = embeddings.shape[:-1] if embeddings is not None and embeddings.dtype in COMPUTE_DTYPES else ()
    if len(shape) != 2 or 0 in shape or (cache is not None and not is_served(cache, len(stack.layers))):
        return None
    batch, length = shape
    seen = 0 if cache is None else cache.get_seq_length()
    if mask is not None and mask.shape != (batch, seen + length):
        return None
    if positions is None:
        positions = torch.arange(seen, seen + length, device="cpu")[None]
    elif positions.shape not in (shape, (1, length)) or (mask is None and length > 1 and _are_packed(positions)):
        return None

    hidden = decoder.embed_tokens(ids) if embeddings is None else embeddings
    dtype, hidden = hidden.dtype, hidden.float()
    if hasattr(decoder, "embedding_multiplier"):
        hidden = hidden * decoder.embedding_multiplier
    rotaries = [decoder.rotary_emb(hidden, positions, *kind) for kind in rotary_kinds(decoder.config)]
    if FAMILIES[decoder.config.model_type].rotary_repeats:
        rotaries = [tuple(table[..., : table.shape[-1] // 2] for table in pair) for pair in rotaries]

    if cache is None and use_cache:
        cache = DynamicCache(config=decoder.config)
    if cache is None:  # the layers take turns with one buffer
        hidden = stack.run(
            hidden, [Cache(new_buffer(stack.layers[0], batch, length), 0)] * len(stack.layers), rotaries, mask
        )
    else:
        halves = half_layers(cache, len(stack.layers))
        buffers = [half.reserve(layer, batch, length, dtype) for half, layer in zip(halves, stack.layers, strict=True)]
        hidden = stack.run(hidden, buffers, rotaries, mask)
        for half, buffer in zip(halves, buffers, strict=True):
            half.advance(buffer, length)
    output = MoeModelOutputWithPast if any(layer.experts for layer in stack.layers) else BaseModelOutputWithPast
    return output(last_hidden_state=hidden.to(dtype), **{cache_name: cache})


def _are_packed(positions: Tensor) -> bool:
    """Positions that start again mark several sequences in one row, which transformers masks from each other."""
    return bool((positions.diff() != 1).any())
