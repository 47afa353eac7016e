"""A quickly packed copy of a checkpoint, to be measured in its place.

It runs twice as fast as the dense model, and its weights are mapped from disk, so it need not fit in memory.
"""

from typing import Any

import torch

from packweight.checkpoints.base import Checkpoint
from packweight.formats.blocks import GGUF_BLOCKS
from packweight.models.assemble import build_skeleton
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.sources import checked_model
from packweight.quantizer.streaming import Report, blaming, dense, reported
from packweight.quantizer.weights import by_slot, find_weights
from packweight.tensor import PackedTensor, quantize

_TYPES = {"linear": "q4_0", "experts": "q4_0", "embedding": "q8_0", "head": "q8_0"}


def load_draft(checkpoint: Checkpoint, store: Store, report: Report) -> Any:
    model = checked_model(checkpoint)
    skeleton = build_skeleton(model.config)
    weights = by_slot(find_weights(skeleton))
    for name, tensor in reported(model.tensors, checkpoint, report, "making a quick copy"):
        weight, key = weights.get(name), f"draft.{name}"
        if key in store:
            continue
        if weight and weight.kind in _TYPES and weight.shape[-1] % GGUF_BLOCKS["q4_0"].values == 0:
            with blaming(checkpoint, name):
                tensor = weight.as_parameter(quantize(weight.as_matrix(dense(tensor)), _TYPES[weight.kind]))
        store[key] = tensor if isinstance(tensor, PackedTensor) else tensor.clone()  # a view would bring its whole file
    # Built afterwards, since the model's small objects would pin the heap that the large ones have left.
    tensors = ((name, store[key]) for name in skeleton.state_dict() if (key := f"draft.{name}") in store)
    return model.build(torch.float32, "cpu", tensors).requires_grad_(False)
