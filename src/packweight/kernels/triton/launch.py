"""The one place where kernels start."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction
from triton.language import constexpr
from triton.language.target_info import current_target

from packweight.kernels.replay import VECTOR_BYTES, note

_H100_PROCESSORS = 132
_MOST_REMEMBERED = 4096

# Triton takes longer to find a compiled kernel than a small product takes to run.
_compiled: dict[tuple, Any] = {}


def _traits(argument: Any) -> Any:
    """At least what Triton compiles a kernel for, and no tensor."""
    if type(argument) is int or argument is None:
        return argument
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % VECTOR_BYTES
    if isinstance(argument, tuple):
        return type(argument), *map(_traits, argument)
    if type(argument) is constexpr:
        return constexpr, _traits(argument.value)
    return type(argument), argument  # 1, 1.0 and True are equal


def launch(kernel: JITFunction, grid: tuple[int, int, int], out: Tensor, /, *arguments: Any, **options: int) -> None:
    """Runs on the current stream of the device of `out`, which is every kernel's first argument."""
    device = out.get_device()
    key = (kernel.fn, device, _traits(out), *map(_traits, arguments), *options.items())
    if compiled := _compiled.get(key):
        start = compiled[grid]
        _run_on(device, start, out, *arguments)
    else:
        if torch.version.hip:
            options.pop("maxnreg", None)
        # Formats say where they round, so the only fused multiply-adds are those that are written as such.
        start = functools.partial(kernel[grid], enable_fp_fusion=False, **options)
        if compiled := _run_on(device, start, out, *arguments):  # the interpreter has none
            if len(_compiled) >= _MOST_REMEMBERED:
                _compiled.clear()
            _compiled[key], start = compiled, compiled[grid]
    note(functools.partial(_run_on, device, start), (out, *arguments))


def _run_on(device: int, start: Callable[..., Any], *arguments: Any) -> Any:
    if device < 0 or device == torch.cuda.current_device():
        return start(*arguments)
    with torch.cuda.device(device):
        return start(*arguments)


def capability(device: torch.device) -> int:
    """Such as 90. It is 0 for AMD's devices and in the interpreter."""
    if device.type == "cuda":
        return _device_capability(device)
    target = current_target()  # of a compilation without a GPU
    return target.arch if target is not None and target.backend == "cuda" else 0


@functools.cache
def _device_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 0 if torch.version.hip else 10 * major + minor


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _H100_PROCESSORS
