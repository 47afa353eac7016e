"""Which kernels serve a device. A back end is a module with the five functions of reference.py."""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

from packweight.errors import PackweightError

VARIABLE = "PACKWEIGHT_KERNELS"
CPU_PATHS = ("avx512", "avx2", "neon", "portable")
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
    elif device_type == "cuda" and importlib.util.find_spec("triton"):
        name = "triton"
    else:
        remedy = "install Triton for fused kernels" if device_type == "cuda" else "it has no fused kernels"
        warnings.warn(f"packweight uses its slow reference kernels on {device_type}: {remedy}", stacklevel=2)
        name = "reference"
    return importlib.import_module(f"packweight.kernels.{name}")
