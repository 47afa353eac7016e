"""Where `precision` holds."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import packweight as pw
from packweight.formats.synthetic import random_matrix
from packweight.kernels.precision import is_exact


def on_a_thread_of_autograd(action):
    """As a GPU's backward pass would be run. On the CPU, autograd changes threads only when passes nest deeply."""
    caller, results = threading.get_ident(), []

    def descend(gradient=None):
        if threading.get_ident() != caller:
            results.append(action())
            return
        leaf = torch.zeros((), requires_grad=True)
        leaf.register_hook(descend)
        leaf.backward()

    descend()
    (result,) = results
    return result


def test_it_holds_on_the_threads_of_autograd_until_the_block_ends():
    with pw.precision("exact"):
        assert on_a_thread_of_autograd(is_exact)
        with pw.precision("fast"):
            assert not on_a_thread_of_autograd(is_exact)
        assert on_a_thread_of_autograd(is_exact)
    assert not on_a_thread_of_autograd(is_exact)


def test_a_block_on_a_thread_of_autograd_restores_what_it_inherited():
    def before_and_after():
        with pw.precision("fast"):
            inside = is_exact()
        return inside, is_exact()

    with pw.precision("exact"):
        assert on_a_thread_of_autograd(before_and_after) == (False, True)


def test_other_threads_and_contexts_are_unaffected():
    with pw.precision("exact"), ThreadPoolExecutor(1) as other:
        assert not other.submit(is_exact).result()
        assert not other.submit(on_a_thread_of_autograd, is_exact).result()
        assert not contextvars.Context().run(is_exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_in_the_same_precision(reentrant):
    weight, x = pw.PackedTensor([random_matrix("nf4", (32, 256))], dtype=torch.float32), torch.randn(2, 256)
    leaf, outputs = x.clone().requires_grad_(), []

    def layer(x):
        outputs.append(F.linear(x, weight))
        return outputs[-1].sin()

    with pw.precision("exact"):
        loss = checkpoint(layer, leaf, use_reentrant=reentrant).sum()
        on_a_thread_of_autograd(loss.backward)
    first, recomputed = outputs
    assert torch.equal(first, recomputed)
