"""The one place where kernels start."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction

_H100_PROCESSORS = 132


def launch(kernel: JITFunction, grid: tuple[int, ...], out: Tensor, *arguments: Any, **options: Any) -> None:
    """Runs on the current stream of the device of `out`, which is every kernel's first argument."""
    with torch.cuda.device(out.device.index if out.is_cuda else -1):
        # Formats say where they round, so the only fused multiply-adds are those that are written as such.
        kernel[grid](out, *arguments, enable_fp_fusion=False, **options)


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _H100_PROCESSORS
