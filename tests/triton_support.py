"""Checking Triton kernels without a GPU: in the interpreter, and by reading their compiled code.

A test module takes the two autouse fixtures by importing them.
"""

import dataclasses
import os
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The KiB of shared memory that a program may have, for each capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


def tensors_in(values):
    for value in values:
        if isinstance(value, tuple):
            yield from tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


@pytest.fixture(autouse=True)
def accesses_stay_inside_arguments(monkeypatch):
    """Returns a list of further tensors that kernels may reach, through addresses that they load.

    An entry may also be a function, which gives such tensors at each launch.
    """
    further = []
    if not INTERPRETED:
        return further
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    extents, run = [], InterpretedFunction.run

    def record(self, *arguments, **options):
        allowed = [tuple(each()) if callable(each) else each for each in further]
        extents[:] = map(extent, tensors_in([*arguments, *options.values(), *allowed]))
        return run(self, *arguments, **options)

    def checked(access, mask_position):
        def check(self, pointers, *rest):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            addresses = pointers.data[np.broadcast_to(rest[mask_position].data.astype(bool), pointers.data.shape)]
            assert sum((addresses >= start) & (addresses + size <= stop) for start, stop in extents).all()
            assert not (addresses % size).any()
            return access(self, pointers, *rest)

        return check

    monkeypatch.setattr(InterpretedFunction, "run", record)
    for name, mask_position in (("create_masked_load", 0), ("create_masked_store", 1)):
        monkeypatch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_position))
    return further


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Most of its time goes into patching the language again at each call of a device function, and into checks for
    overflow whose results it drops."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    call, run, builder = InterpretedFunction.__call__, InterpretedFunction.run, interpreter_builder
    patched = set()  # the modules that have been, since the launch

    def direct(self, *arguments, **options):
        if self.fn.__module__.startswith("packweight") or self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", direct)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **options: patched.clear() or run(*args, **options))
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@contextmanager
def compiling_for(capability):
    """Yields a list of the kernels that the block would launch on such a GPU, in order, compiled and not run."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernels, run = [], triton.JITFunction.run

    def only_compile(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: -capability,  # the key of Triton's caches, which no real device has
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", only_compile)
        yield kernels


def dump(kernel, option):
    """What cuobjdump prints with `-sass` or `-res-usage`."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def check_resources(kernel):
    """No registers spill, and the shared memory is there on the kernel's target."""
    assert re.findall(r"STACK:(\d+)", dump(kernel, "-res-usage")) == ["0"], kernel.name
    assert kernel.metadata.shared <= SHARED_MEMORY[kernel.metadata.target.arch] << 10, kernel.name


def loops(kernel):
    """Each loop's instructions in order, as names and operands."""
    text = re.sub(r" +[?&]\w[^ ;]*", "", dump(kernel, "-sass"))  # some versions add notes on scheduling
    code = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?([\w.]+)(.*?);", text)
    jumps = [
        (int(target.split()[-1], 16), int(place, 16))
        for place, name, target in code
        if name.startswith("BRA") and "0x" in target
    ]
    return [
        [(name, operands) for place, name, operands in code if start <= int(place, 16) <= stop]
        for start, stop in jumps
        if start < stop
    ]


def longest_loop(kernel):
    """How often each instruction appears in it."""
    return Counter(name for name, _ in max(loops(kernel), key=len))


def count(loop, pattern):
    return sum(times for name, times in loop.items() if re.match(pattern, name))


def steps(kernel):
    """The instructions of the longest loop, twice over."""
    return 2 * max(loops(kernel), key=len)


def check_wgmma_operands(kernel):
    """wgmma reads its registers after it is issued, so nothing may write to them until it has been waited for."""
    groups = [set()]
    for name, operands in steps(kernel):
        if name.startswith("HGMMA"):
            if operand := re.match(r"\s*R\d+, R(\d+)", operands):
                groups[-1] |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in operands:
                groups.append(set())
        elif name.startswith("WARPGROUP.DEPBAR"):
            del groups[: -1 - int(operands.split()[-1], 16)]
        elif written := re.match(r"\s*R(\d+)", operands):
            assert not any(int(written[1]) in group for group in groups), (name, operands)
