"""Finds the padding in transformers' attention masks, where padding and causality are all that they say."""

from typing import Any

import torch
from torch import Tensor

from packweight import upstream
from packweight.engine.checks import require


def padding_of(mask: Any, config: Any, batch: int, seen: int, count: int, device: torch.device) -> Tensor | None:
    """bool [batch, seen + count], False for padding, or None for no padding. Raises UnsupportedError."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    require(all(is_plain(each, device) for each in masks if each is not None), "the mask is unusual")
    if isinstance(mask, dict):
        return _padding_of_layers(mask, config, batch, seen, count, device)
    require(mask is None or mask.shape == (batch, seen + count), "the mask is unusual")
    return None if mask is None or mask.all() else mask.bool().contiguous()


def is_plain(value: Any, device: torch.device) -> bool:
    return type(value) is Tensor and value.device == device


def _padding_of_layers(
    masks: dict[str, Any], config: Any, batch: int, seen: int, count: int, device: torch.device
) -> Tensor | None:
    """Multimodal models make a mask for each kind of layer before they call their language model."""
    kinds, length = set(getattr(config, "layer_types", None) or ()), seen + count
    usual = {"full_attention"} <= kinds <= {"full_attention", "sliding_attention"} and kinds <= masks.keys()
    require(usual and upstream.attention_implementation(config) == "sdpa", "the masks are unusual")
    full = masks["full_attention"]
    for mask in masks.values():
        fits = mask is None or (mask.dtype == torch.bool and mask.shape[:3] == (batch, 1, count))
        require(fits and (mask is None or mask.shape[3] <= length), "the masks are unusual")
    require(full is None or full.shape[3] == length, "the masks are unusual")
    visible = torch.ones(batch, length, dtype=torch.bool, device=device) if full is None else full[:, 0, -1]
    positions = torch.arange(length, device=device)
    distances = positions[seen:, None] - positions
    for kind in kinds:
        window = config.sliding_window if kind == "sliding_attention" else length
        if masks[kind] is None:  # sdpa's own causal mask
            require(full is None and length <= window and (count == 1 or not seen), "the masks are unusual")
            continue
        expected = (distances >= 0) & (distances < window) & visible[:, None]
        dropped = length - masks[kind].shape[3]
        same = torch.equal(masks[kind][:, 0], expected[..., dropped:]) and not expected[..., :dropped].any()
        require(same, "some tokens see later ones")
    return None if visible.all() else visible.contiguous()
