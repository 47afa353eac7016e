"""Which kernels serve a device. A back end is a module with the five functions of reference.py."""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

import torch

from packweight.errors import PackweightError

VARIABLE = "PACKWEIGHT_KERNELS"
CPU_PATHS = ("avx512", "avxvnni", "avx2", "neon", "portable")
_CHOICES = ("reference", "triton", *CPU_PATHS)


def forced_path() -> str | None:
    choice = os.environ.get(VARIABLE, "").strip().lower()
    if choice and choice not in _CHOICES:
        raise PackweightError(f"{VARIABLE}={choice} names no kernels; unset it or use one of {', '.join(_CHOICES)}")
    return choice or None


@functools.cache
def backend_for(device_type: str) -> ModuleType:
    forced = forced_path()
    if forced in ("reference", "triton"):
        name = forced
    elif device_type == "cpu":
        name = "cpu"
    elif obstacle := _triton_obstacle(device_type):
        warnings.warn(f"packweight uses its slow reference kernels on {device_type}: {obstacle}", stacklevel=2)
        name = "reference"
    else:
        name = "triton"
    return importlib.import_module(f"packweight.kernels.{name}")


def _triton_obstacle(device_type: str) -> str | None:
    if device_type != "cuda":
        return "it has no fused kernels"
    if not importlib.util.find_spec("triton"):
        return "`pip install triton` for fused kernels"
    devices = range(0 if torch.version.hip else torch.cuda.device_count())
    too_old = any(torch.cuda.get_device_capability(device) < (8, 0) for device in devices)
    return "fused kernels need every visible GPU to have compute capability 8.0 or later" if too_old else None
