import pytest
import torch
from hypothesis import settings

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
def no_gradients():
    with torch.no_grad():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
