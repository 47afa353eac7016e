"""The device and the dtype that a user asks for."""

import torch

from packweight.errors import PackweightError
from packweight.kernels import COMPUTE_DTYPES

Device = str | int | torch.device


def resolve_device(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise PackweightError(f"the device {device!r} cannot be used ({cause}); 'cpu' always can") from error


def resolve_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None or dtype == "auto":
        if device.type in ("cpu", "meta"):
            return torch.float32
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(resolved, torch.dtype) or resolved not in COMPUTE_DTYPES:
        raise PackweightError(f"dtype is the type to compute in: float32, float16 or bfloat16, not {dtype!r}")
    return resolved
