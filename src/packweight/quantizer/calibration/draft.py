"""A quickly packed copy of a checkpoint, to be measured in its place.

It runs twice as fast as the dense model, and its weights are mapped from disk, so it need not fit in memory.
"""

from typing import Any

import torch

from packweight.formats.format import Choice
from packweight.formats.registry import FORMATS
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.encoding import encoded
from packweight.quantizer.plan import Plan
from packweight.quantizer.progress import Report
from packweight.quantizer.recipes import parse_recipe
from packweight.quantizer.sources import ModelSource
from packweight.tensor import PackedTensor

_TYPES = {"linear": "q4_0", "experts": "q4_0", "embedding": "q8_0", "head": "q8_0"}


def load_draft(source: ModelSource, store: Store, report: Report) -> Any:
    recipe = parse_recipe("q4_0")
    inventory = source.inventory(recipe.format)
    choices = {
        name: Choice(FORMATS[_TYPES[weight.kind]], {})
        for name, weight in inventory.weights.items()
        if weight.kind in _TYPES and recipe.format.fits(weight.shape[-1])
    }
    wanted = (item for item in source.tensors(report, "making a quick copy") if f"draft.{item[0]}" not in store)
    for name, tensor in encoded(wanted, Plan(recipe, inventory, choices, [], [])):
        # A view would bring its whole file.
        store[f"draft.{name}"] = tensor.tiled() if isinstance(tensor, PackedTensor) else tensor.clone()
    # Built afterwards, since the model's small objects would pin the heap that the large ones have left.
    tensors = ((name, store[f"draft.{name}"]) for name in source.shapes)
    return source.stored.build(torch.float32, "cpu", tensors).requires_grad_(False)
