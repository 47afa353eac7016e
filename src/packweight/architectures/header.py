"""What a GGUF file says about its model, whether the file exists or is only planned."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from packweight.errors import PackweightError

_REQUIRED: Any = object()
# llama.cpp takes one number for these, or one for each layer.
_PER_LAYER_KEYS = frozenset(
    {
        "feed_forward_length",
        "expert_feed_forward_length",
        "expert_used_count",
        "attention.head_count",
        "attention.head_count_kv",
    }
)


@dataclass(frozen=True)
class Header:
    architecture: str
    keys: Mapping[str, Any]  # without the architecture's name before them
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors
    read: Callable[[str], Tensor]
    # The keys before general.type, which llama.cpp's converter puts first and packweight after the settings.
    own_keys: frozenset[str] = frozenset()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """The key's value. Where it lists one for each layer, they must agree."""
        value = self.per_layer(key, default)
        if key not in _PER_LAYER_KEYS or not isinstance(value, list):
            return value
        sizes = set(value[: self.layers]) - {0}  # 0 marks a layer of another kind
        if len(sizes) != 1:
            raise PackweightError(
                f"{self.architecture}.{key} is {value!s:.80}, but transformers' model has one size for all layers"
            )
        return sizes.pop()

    def per_layer(self, key: str, default: Any = _REQUIRED) -> Any:
        """The key's value as it is stored: one for all layers, or a list."""
        value = self.keys.get(key, default)
        if value is _REQUIRED:
            raise PackweightError(f"the key {self.architecture}.{key} is missing")
        # The shortest decimal with the same float32 is the number that the source's config had.
        return float(str(np.float32(value))) if key in self.keys and isinstance(value, float) else value

    def of_each_layer(self, key: str) -> list[Any]:
        value = self.per_layer(key)
        if isinstance(value, list) and len(value) < self.layers:
            raise PackweightError(f"{self.architecture}.{key} has {len(value)} values for {self.layers} layers")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    @property
    def layers(self) -> int:
        """Without the draft layers at the end, which only speculative decoding runs."""
        return self.get("block_count") - self.get("nextn_predict_layers", 0)

    def require(self, key: str, value: Any) -> None:
        """Refuses a setting that llama.cpp would follow and transformers' model cannot."""
        if (stated := self.get(key, value)) != value:
            raise PackweightError(
                f"{self.architecture}.{key} is {stated!r:.80}, but transformers' model can only have {value!r}"
            )

    def with_keys(self, changes: Mapping[str, Any]) -> "Header":
        """None removes a key."""
        return replace(self, keys={key: value for key, value in {**self.keys, **changes}.items() if value is not None})
