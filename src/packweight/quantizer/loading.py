"""Quantizes a checkpoint into a live model, without ever holding the dense one."""

from typing import Any

import torch

from packweight.checkpoints.base import Checkpoint
from packweight.models.placement import Device
from packweight.quantizer.recipes import recipe_name
from packweight.quantizer.sources import checked_model
from packweight.quantizer.streaming import Job
from packweight.quantizer.transformers_model import plan_checkpoint, quantized_tensors


def load_quantized(checkpoint: Checkpoint, format: str, bits: float | None, dtype: torch.dtype, device: Device) -> Any:
    """No text is used, so that loading stays quick."""
    job = Job(checkpoint, recipe_name(format), bits)
    model = checked_model(checkpoint)
    with torch.no_grad():
        tensors = quantized_tensors(job, model.tensors, *plan_checkpoint(job, model.config))
        return model.build(dtype, device, tensors)
