"""An 8-bit copy of a checkpoint, to be measured in its place.

It runs twice as fast as the dense model, and its weights are mapped from disk, so it need not fit in memory.
"""

import gc
import math
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from packweight.formats.format import Choice
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.encoding import Tensors, encoded
from packweight.quantizer.plan import Plan
from packweight.quantizer.progress import Report
from packweight.quantizer.recipes import parse_recipe
from packweight.quantizer.sources import ModelSource
from packweight.tensor import PackedTensor

_KINDS = ("linear", "experts", "embedding", "head")
# Room for the copy, and for a window's activations.
_GPU_BYTES_PER_VALUE, _GPU_SPARE_BYTES = 2.5, 2 << 30


def load_draft(source: ModelSource, store: Store, prefers_gpu: bool, report: Report) -> Any:
    recipe = parse_recipe("q8_0")
    inventory = source.inventory(recipe.format)
    choices = {
        name: Choice(recipe.format, {})
        for name, weight in inventory.weights.items()
        if weight.kind in _KINDS and recipe.format.fits(weight.shape[-1])
    }
    wanted = (item for item in source.tensors(report, "making a quick copy") if f"draft.{item[0]}" not in store)
    for name, tensor in encoded(wanted, Plan(recipe, inventory, choices, [], [])):
        # A view would bring its whole file.
        store[f"draft.{name}"] = tensor.tiled() if isinstance(tensor, PackedTensor) else tensor.clone()
    # Built afterwards, since the model's small objects would pin the heap that the large ones have left.
    tensors = ((name, store[f"draft.{name}"]) for name in source.shapes)
    return build(source, tensors, prefers_gpu)


def build(source: ModelSource, tensors: Tensors, prefers_gpu: bool) -> Any:
    device = "cuda" if prefers_gpu and _fits_gpu(source) else "cpu"
    stored = replace(source.stored, config=deepcopy(source.stored.config))  # building sets its dtype
    return stored.build(torch.float32, device, tensors).requires_grad_(False)


def _fits_gpu(source: ModelSource) -> bool:
    values = sum(map(math.prod, source.shapes.values()))
    if not torch.cuda.is_available():
        return False
    gc.collect()  # an earlier copy holds reference cycles
    torch.cuda.empty_cache()
    return _GPU_BYTES_PER_VALUE * values + _GPU_SPARE_BYTES < torch.cuda.mem_get_info()[0]
