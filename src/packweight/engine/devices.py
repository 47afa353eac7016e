"""Which executor serves a device."""

import torch

from packweight.engine.checks import device_of, require
from packweight.engine.decoder import Decoder
from packweight.engine.executor import Executor
from packweight.kernels import COMPUTE_DTYPES
from packweight.kernels.backends import backend_for


def _kernels(device: torch.device) -> str:
    return backend_for(device.type).__name__.rpartition(".")[2]


def is_native(device: torch.device) -> bool:
    return _kernels(device) == "cpu"


def device_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return "the weights are not on the CPU or an NVIDIA GPU"
    return "the reference kernels are in use" if _kernels(device) == "reference" else None


def executor_for(decoder: Decoder, dtype: torch.dtype) -> Executor:
    """For a device without an obstacle. Each import needs what only its own device has."""
    if is_native(device_of(decoder)):
        from packweight.engine.cpu import CpuExecutor

        return CpuExecutor(decoder)
    from packweight.engine.gpu import GpuExecutor

    require(dtype in COMPUTE_DTYPES, f"the model computes in {dtype}")
    return GpuExecutor(decoder, dtype)
