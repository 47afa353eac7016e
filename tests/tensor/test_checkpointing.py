"""Gradient checkpointing has to compute the same values again, or a router may choose other experts."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import packweight as pw


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["fast", "exact"])
def test_the_second_pass_has_the_precision_of_the_first(mode, reentrant):
    weight, outputs = pw.quantize(torch.randn(64, 64), "nf4"), []

    def layer(x):
        outputs.append(F.linear(x, weight))
        return outputs[-1].sin()

    with pw.precision(mode):
        checkpoint(layer, torch.randn(8, 64, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert torch.equal(*outputs)
