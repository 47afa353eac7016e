"""The true shapes of the layers that HIGGS and EXL2 pad, as far as a config tells them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from packweight.formats.layout import ceil_div

if TYPE_CHECKING:
    from torch import Tensor

# A pattern for the end of a layer's name, and the config keys that give its outputs and its inputs.
_SIZE_KEYS = (
    (r"lm_head", "vocab_size", "hidden_size"),
    (r"q_proj", "attention_size", "hidden_size"),
    (r"(k|v)_proj", "key_size", "hidden_size"),
    (r"(qkv|gate_up)_proj", None, "hidden_size"),
    (r"o_proj", "hidden_size", "attention_size"),
    (r"shared_expert\.(gate|up)_proj", "shared_expert_intermediate_size", "hidden_size"),
    (r"shared_expert\.down_proj", "hidden_size", "shared_expert_intermediate_size"),
    (r"experts\.\d+\.(gate_proj|up_proj|w1|w3)", "expert_size", "hidden_size"),
    (r"experts\.\d+\.(down_proj|w2)", "hidden_size", "expert_size"),
    (r"mlp\.(gate|up)_proj", "intermediate_size", "hidden_size"),
    (r"mlp\.down_proj", "hidden_size", "intermediate_size"),
)


def true_shape(
    prefix: str, padded: tuple[int, ...], multiples: tuple[int, int], config: Mapping[str, Any]
) -> tuple[int, ...]:
    """A size from the config counts only if padding it gives the stored size."""
    if multiples == (1, 1):
        return padded
    sizes = {key: value for key, value in config.items() if type(value) is int and value > 0}
    heads = sizes.get("num_attention_heads", 0)
    sizes["attention_size"] = heads * sizes.get("head_dim", 0) or sizes.get("hidden_size", 0)
    sizes["key_size"] = sizes["attention_size"] * sizes.get("num_key_value_heads", heads) // max(heads, 1)
    sizes["expert_size"] = sizes.get("moe_intermediate_size") or sizes.get("intermediate_size", 0)
    for pattern, *keys in _SIZE_KEYS:
        if re.search(rf"(^|\.){pattern}$", prefix):
            claimed = [sizes.get(key or "", 0) for key in keys]
            return padded[:-2] + tuple(
                size if ceil_div(size, multiple) * multiple == stored else stored
                for size, multiple, stored in zip(claimed, multiples, padded[-2:], strict=True)
            )
    return padded


def crop(weight: "Tensor", shape: tuple[int, ...]) -> "Tensor":
    """An untiled weight of one part, without the padding beyond `shape`."""
    from packweight.tensor import PackedTensor

    if weight.shape == shape or not isinstance(weight, PackedTensor):
        return weight
    (matrix,) = weight.parts
    layout, rows = replace(matrix.layout, columns=shape[-1]), matrix.rows[..., : shape[-2], :].contiguous()
    return PackedTensor([replace(matrix, layout=layout, rows=rows)], shape, weight.dtype)
