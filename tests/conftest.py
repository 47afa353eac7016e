import pytest
import torch
from hypothesis import settings
from support import plain_bitsandbytes

import packweight as pw

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def exact():
    with pw.precision("exact"):
        yield


@pytest.fixture
def bitsandbytes_as_reference():
    with plain_bitsandbytes():
        yield


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def small_benchmarks(monkeypatch):
    from packweight.benchmarks import kernels, machine

    small = kernels.Sizes((32, 256), (32, 256), (8,), (4, 16, 256), active_experts=2, rotation_bytes=10_000)
    monkeypatch.setattr(kernels, "Sizes", lambda: small)
    monkeypatch.setattr(machine, "_UNCACHED_BYTES", 8 << 20)  # it is read in pieces of 4 MiB
    monkeypatch.setattr(machine, "_DOT_ROUNDS", 1000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def steps(monkeypatch):
    """For each step that reaches the engine, the number of new tokens of each of its sequences."""
    from packweight.engine.executor import Executor

    calls, check = [], Executor.check_step
    monkeypatch.setattr(Executor, "check_step", lambda *args: calls.append(args[2]) or check(*args))
    return calls


@pytest.fixture
def choices(monkeypatch):
    """One entry for each token that the CPU's sampler chose."""
    from packweight.engine.cpu import CpuSampler

    calls, choose = [], CpuSampler.choose
    monkeypatch.setattr(CpuSampler, "choose", lambda *args: calls.extend(args[2]) or choose(*args))
    return calls
