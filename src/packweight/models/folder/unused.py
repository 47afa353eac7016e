"""Stored tensors that a model has no place for. Those of other heads are left out; others show the config is wrong."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from packweight import upstream
from packweight.errors import PackweightError
from packweight.models.assemble import is_disposable, some_of

# Buffers that older versions saved and that models now compute.
_OBSOLETE = re.compile(r".*(rotary(_pos)?_emb\.inv_freq|\.(attn|attention)\.(masked_)?bias|\.position_ids)")
# What follows a layer's name in a tensor that would change the layer's output.
_PART_OF_LAYER = re.compile(r"bias$|(?!input_scale|scale_input).*(scale|zero|absmax|g_idx|lora_|base_layer)")


def leave_out(path: Path, model: Any, unused: Mapping[str, str]) -> None:
    """Warns or refuses. `unused` has the model's form of each stored name."""
    unused = {
        stored: name
        for stored, name in unused.items()
        if not (_OBSOLETE.fullmatch(stored) or is_disposable(model, name) or is_disposable(model, stored))
    }
    modules = dict(model.named_modules(remove_duplicate=False))
    in_layers = defaultdict(list)
    for stored, name in unused.items():
        parts = name.split(".")
        depth = next(depth for depth in range(len(parts) - 1, -1, -1) if ".".join(parts[:depth]) in modules)
        owner, rest = modules[".".join(parts[:depth])], parts[depth:]
        if isinstance(owner, nn.ModuleList) and rest[0].isdecimal() and not _predicts_further(model, owner, rest[0]):
            raise _refusal(path, model, stored, f"it has only {len(owner)} {parts[depth - 1]}")
        if "weight" in upstream.parameters_of(owner) and _PART_OF_LAYER.match(".".join(rest)):
            raise _refusal(path, model, stored, "it would change the output of its layer")
        if (layer := re.fullmatch(r"(.*?)\.(\d+)\.(.*weight)", name)) and f"{layer[1]}.{layer[2]}" in modules:
            in_layers[layer[1], layer[3]].append(stored)
    for (layers, _), found in in_layers.items():
        if len(found) == len(upstream.children_of(modules[layers])):
            raise _refusal(path, model, found[0], "every layer has one")
    if unused:
        warnings.warn(
            f"{path} holds tensors that a {type(model).__name__} does not use: {some_of(list(unused))}", stacklevel=2
        )


def _predicts_further(model: Any, layers: nn.ModuleList, index: str) -> bool:
    """Layers past the last one may predict further tokens, for speculative decoding."""
    config = model.config.get_text_config()
    counts = (getattr(config, key, None) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    return any(type(count) is int and float(index) < len(layers) + count for count in counts)


def _refusal(path: Path, model: Any, stored: str, reason: str) -> PackweightError:
    return PackweightError(
        f"{path}: the config gives a {type(model).__name__} with no place for {stored!r}, which cannot be left out, as "
        f"{reason}; check that the config is that of these weights"
    )
