"""What a released version stored must open for ever."""

import pytest
import torch
from support import DATA, relative_error

import packweight as pw

RELEASED = DATA / "released"
EXPECTED = torch.load(RELEASED / "expected.pt", weights_only=True)


@pytest.fixture(scope="module")
def stored():
    return torch.load(RELEASED / "tensors.pt", weights_only=True) | pw.load(RELEASED / "higgs_extension")


@pytest.mark.parametrize("name", EXPECTED)
def test_pickles_and_the_higgs_extension_keep_their_values(stored, name):
    weight, (*description, row_sums) = stored[name], EXPECTED[name]
    assert [weight.format, weight.shape, weight.dtype] == description
    assert isinstance(weight, torch.nn.Parameter) == (name == "parameter")
    dense = weight.dequantize(torch.float32).double()
    assert relative_error(dense @ torch.arange(dense.shape[-1], dtype=torch.float64).cos(), row_sums) < 1e-6
