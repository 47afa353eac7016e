"""Sizes that a transformers config implies."""

from typing import Any


def layer_config(config: Any, layer: int) -> Any:
    """The config as one layer sees it."""
    return config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
