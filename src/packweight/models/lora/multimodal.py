"""An adapter for a multimodal model on its language model alone, which is what a GGUF file holds, and the reverse."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from packweight.models.lora.layers import is_layer, unwrapped

_WHOLE = "model.language_model"
# Each reads a name, or a pattern of names in which dots may be escaped.
_INNER = re.compile(r"(?<!\w)language_model\\?\.(?!\*)")
_OUTER = re.compile(r"^(\^?model)(\\?\.)(?!\*)")
_PATTERNS = ("rank_pattern", "alpha_pattern", "trainable_token_indices", "target_parameters", "modules_to_save")


def with_names_of(model: Any, config: Any, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """The adapter's tensors under the names that `model` has for them. peft's `config` is changed to match."""
    modules = dict(model.named_modules())
    is_of_whole = any(map(_INNER.search, saved))
    if is_of_whole and not any("language_model" in name for name in modules):
        # The towers are not there, and text never passes through them.
        saved = {key: tensor for key, tensor in saved.items() if _INNER.search(key) or key.startswith("lm_head.")}
        return _renamed(lambda name: _INNER.sub("", name), modules, config, saved)
    if not is_of_whole and _WHOLE in modules and any(key.startswith("model.layers.") for key in saved):
        return _renamed(lambda name: _OUTER.sub(r"\1\2language_model\2", name), modules, config, saved)
    return saved


def _renamed(
    rename: Callable[[str], str], modules: dict[str, Any], config: Any, saved: dict[str, Tensor]
) -> dict[str, Tensor]:
    for option in _PATTERNS:
        if isinstance(value := getattr(config, option), dict):
            setattr(config, option, {rename(name): each for name, each in value.items()})
        elif value:
            setattr(config, option, [rename(name) if isinstance(name, str) else name for name in value])
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        if "language_model" in pattern and _WHOLE not in modules:
            raise ValueError(f"its pattern {pattern!r} is written for the whole multimodal model")
    saved = {rename(key): tensor for key, tensor in saved.items()}
    # The targets are spelled out, since the same words pick other layers here.
    adapted = {unwrapped(key.partition(".lora_")[0]) for key in saved if ".lora_" in key}
    config.target_modules = {name for name in adapted if is_layer(modules.get(name))}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    return saved
