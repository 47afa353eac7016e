"""A quickly packed copy of a checkpoint, to be measured in its place.

It runs twice as fast as the dense model, and its weights are mapped from disk, so it need not fit in memory.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from packweight.checkpoints.base import Checkpoint
from packweight.formats.blocks import GGUF_BLOCKS
from packweight.models.assemble import build_skeleton
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.sources import checked_model
from packweight.quantizer.streaming import Report, blaming, dense, reported
from packweight.quantizer.weights import by_slot, find_weights
from packweight.tensor import quantize

_TYPES = {"linear": "q4_0", "experts": "q4_0", "embedding": "q8_0", "head": "q8_0"}


def load_draft(checkpoint: Checkpoint, store: Store, report: Report) -> Any:
    model = checked_model(checkpoint)
    weights = by_slot(find_weights(build_skeleton(model.config)))

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in reported(model.tensors, checkpoint, report, "making a quick copy"):
            weight, key = weights.get(name), f"draft.{name}"
            if weight is None or weight.kind not in _TYPES or weight.shape[-1] % GGUF_BLOCKS["q4_0"].values:
                yield name, tensor
                continue
            if key not in store:
                with blaming(checkpoint, name):
                    packed = quantize(weight.as_matrix(dense(tensor)), _TYPES[weight.kind])
                store[key] = weight.as_parameter(packed)
            yield name, store[key]

    return model.build(torch.float32, "cpu", tensors())
