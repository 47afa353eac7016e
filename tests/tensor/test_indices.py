"""An index outside a packed embedding is an error on every device."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import packweight as pw
from packweight.formats.synthetic import random_matrix
from packweight.kernels import backends

ON_A_GPU = """
import torch, packweight as pw
from packweight.formats.synthetic import random_matrix
table = pw.PackedTensor([random_matrix("q8_0", (17, 32))], dtype=torch.float32).cuda()
torch.nn.functional.embedding(torch.tensor([3, {index}], device="cuda"), table)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("index", [-1, 17, 2**32])
def test_torch_checks_the_indices_that_the_host_cannot_see(index, monkeypatch):
    table = pw.PackedTensor([random_matrix("q8_0", (17, 32))], dtype=torch.float32)
    # Like a GPU's, this kernel takes any index.
    monkeypatch.setattr(backends.backend_for("cpu"), "gather", lambda matrix, ids, dtype: torch.zeros(len(ids), 32))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda self: False), raising=False)
    assert F.embedding(torch.tensor([0, 16]), table).shape == (2, 32)
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(torch.tensor([3, index]), table)


@pytest.mark.gpu
@pytest.mark.parametrize("index", [-1, 17])
def test_a_gpu_asserts(index):
    """In a process of its own, because the assertion ends the use of the device."""
    result = subprocess.run([sys.executable, "-c", ON_A_GPU.format(index=index)], capture_output=True, text=True)
    assert result.returncode
    assert "device-side assert" in result.stderr
