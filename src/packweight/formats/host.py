"""Checkpoints are read and written on the CPU, whatever default device the user has set."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def on_cpu() -> Iterator[None]:
    # A device context slows every operation, so there is none unless it is needed.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
