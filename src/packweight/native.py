"""Loads the compiled modules and lends them torch's threads."""

import ctypes
import functools
import importlib
import os
from pathlib import Path
from types import ModuleType

import torch

from packweight import upstream
from packweight.errors import PackweightError

_TORCH_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


@functools.cache
def native_module(name: str) -> ModuleType:
    """`_kernels` or `_encoders`."""
    try:
        module = importlib.import_module(f"packweight.{name}")
    except ImportError as error:
        raise PackweightError(
            f"packweight's compiled module {name} does not load ({error}); install it again from its wheel or source"
        ) from error
    module.share_threads(_torch_function("torch_parallel_for"), _torch_function("torch_get_num_threads"))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(_forget_threads, module))
    return module


def _forget_threads(module: ModuleType) -> None:
    """A forked child has none of its parent's OpenMP threads, and would wait for them for ever."""
    if torch.get_num_threads() > 1:
        module.share_threads(0, 0)


def _torch_function(name: str) -> int:
    paths = [Path(torch.__file__).parent / "lib" / library for library in _TORCH_LIBRARIES]
    # Distributions that keep torch's libraries elsewhere still reach them through its extension module.
    path = next((path for path in paths if path.exists()), upstream.EXTENSION_FILE)
    try:
        return ctypes.cast(getattr(ctypes.CDLL(str(path)), name), ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise PackweightError(
            f"torch {torch.__version__} does not export {name}; install torch 2.11 or later"
        ) from error
