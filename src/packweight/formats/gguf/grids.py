"""The codebooks of the IQ1, IQ2 and IQ3 types, taken from the `gguf` package."""

import functools

import torch
from torch import Tensor

GRID_NAMES = ("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


@functools.cache
def grid(name: str) -> Tensor:
    """int8 [entries, 8 or 4] on the CPU, shared by all callers. iq1_m uses the grid of iq1_s."""
    from gguf import quants

    block_type = getattr(quants, name.upper())
    block_type.init_grid()
    with torch.inference_mode(False):
        return torch.from_numpy(block_type.grid.reshape(block_type.grid_shape).astype("int8"))
