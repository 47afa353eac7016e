"""Keeps a save from replacing a model's unquantized source with something that holds less."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.paths import same_file
from packweight.checkpoints.publishing import Output
from packweight.checkpoints.source import open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.formats.registry import FORMATS
from packweight.models.origin import Origin, was_quantized

_FLOATS = FLOAT_TYPES | {"f64": torch.float64}
# What lies beside a vision tower in an mmproj file or in one of Ollama's, and is never loaded.
_UNREAD = ("a.", "mm.a.", "mtp.")


def is_source(output: Output, origin: Origin) -> bool:
    if str(output.target) in origin.sources:
        return True
    if not (path := origin.path):
        return False
    weights: list[Path] = [*path.glob("*.safetensors"), *path.glob("*.bin")]  # which may be links
    weights += [origin.mmproj] if origin.mmproj else []
    return same_file(path, output.target) or bool(output.replaced_inputs([path, *weights]))


def refuse_loss_of_source(output: Output, origin: Origin, saved: Any) -> None:
    """Looks at the finished draft. Where the source is unknown or has moved, any checkpoint may be it."""
    is_known = is_source(output, origin)
    if not output.identity() or (not is_known and origin.path and origin.path.exists()):
        return
    try:
        old = open_checkpoint(output.target)
    except PackweightError:  # nothing that the model could have come from
        return
    unread = {name for name in old.tensors if name.startswith(_UNREAD)} if is_known and origin.mmproj else set()
    if unread and (lost := unread - open_checkpoint(output.draft).tensors.keys()):
        raise PackweightError(
            f"{output.path} holds an audio tower or draft layers, such as {min(lost)}, and saving would lose them; "
            "give another path, or overwrite=True"
        )
    if _is_quantized(old):
        return
    new = open_checkpoint(output.draft)
    quantized = _is_quantized(new) or (isinstance(saved, nn.Module) and was_quantized(saved))
    if quantized or (is_known and _values(new).total() < _values(old).total()) or _would_round(old, new):
        raise PackweightError(
            f"{output.path} {'holds' if is_known else 'may hold'} the unquantized original of these weights, and "
            "saving would lose some of it; give another path, or overwrite=True"
        )


def _is_quantized(checkpoint: Checkpoint) -> bool:
    return any(name in FORMATS and not FORMATS[name].lossless for name in _values(checkpoint))


def _values(checkpoint: Checkpoint) -> Counter[str]:
    """How many there are of each format."""
    counts: Counter[str] = Counter()
    for info in checkpoint.tensors.values():
        counts[info.format] += math.prod(info.shape)
    return counts


def _would_round(old: Checkpoint, new: Checkpoint) -> bool:
    """Whether the new types cannot hold the old values. A tensor whose name has gone is taken to have the usual one."""
    counts = _values(new)
    usual = max(counts, key=counts.__getitem__, default="")
    for name, info in old.tensors.items():
        before, after = (
            _FLOATS.get(info.format),
            _FLOATS.get(new.tensors[name].format if name in new.tensors else usual),
        )
        if before and after and torch.promote_types(before, after) != after:
            values = old.read(name)
            if not torch.allclose(values.to(after).to(before), values, rtol=0, atol=0, equal_nan=True):
                return True
            old.release(name)
    return False
