"""Checkpoints are read, searched and written on the CPU, whatever default device or autocast the user has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def on_cpu() -> Iterator[None]:
    with ExitStack() as contexts:
        if torch.get_default_device().type != "cpu":  # a device context slows every operation
            contexts.enter_context(torch.device("cpu"))
        if torch.is_autocast_enabled("cpu"):  # it would round sums, and refuses to join float16 scales
            contexts.enter_context(torch.autocast("cpu", enabled=False))
        yield
