import warnings

import pytest
import torch
import torch.nn.functional as F
from support import EXACT_TOLERANCE, relative_error
from tensor_support import KINDS, random_weight
from torch.autograd import forward_ad

import packweight as pw
from packweight import kernels
from packweight.kernels.precision import is_exact
from packweight.tensor import compute

pytestmark = pytest.mark.filterwarnings("error")

# Each kind in its own shape, then weights whose rows are not the stored rows.
MATRICES = [(kind, None) for kind in KINDS] + [("nf4", (101, 100)), ("q4_k+exl2", (20, 512))]


@pytest.fixture(autouse=True)
def exact_in_small_chunks(monkeypatch):
    monkeypatch.setattr(compute, "CHUNK_VALUES", 3000)
    with pw.precision("exact"):
        yield


def assert_same_function(function, weight, dense, *shapes):
    """Outputs and gradients match the dense weight's, and nothing of the weight's size is saved dense."""
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        got = function(weight, *inputs)
    assert all(isinstance(tensor, pw.PackedTensor) for tensor in saved if tensor.numel() == dense.numel())
    expected = function(dense, *inputs)
    grad = torch.randn_like(expected)
    pairs = zip(torch.autograd.grad(got, inputs, grad), torch.autograd.grad(expected, inputs, grad), strict=True)
    with torch.inference_mode():
        inferred = function(weight, *inputs)
    for one, other in [(got, expected), (inferred, expected), *pairs]:
        assert relative_error(one, other) < EXACT_TOLERANCE[torch.float32]


@pytest.mark.parametrize(("kind", "shape"), MATRICES)
def test_products_and_their_gradients(kind, shape):
    weight, dense = random_weight(kind, viewed_as=shape)
    rows, columns = dense.shape
    for function, *shapes in [
        (lambda w, x, b: F.linear(x, w, b).relu_(), (2, 3, columns), rows),
        (lambda w, x: F.linear(input=x, weight=w), columns),
        (lambda w, x: F.linear(x, w.t()), (3, rows)),
        (lambda w, x: x @ w.T, (2, 3, columns)),
        (lambda w, x: w @ x, (columns, 3)),
        (lambda w, x: torch.mm(x, w), (3, rows)),
        (lambda w, x, b: torch.addmm(b, x, w.t()), (3, columns), rows),
        (lambda w, x, b: torch.addmm(b, x, w.t(), beta=2, alpha=3), (3, columns), (3, rows)),
    ]:
        assert_same_function(function, weight, dense, *shapes)


@pytest.mark.parametrize(("kind", "shape"), [(kind, None) for kind in KINDS] + [("nf4", (3, 101, 100))])
def test_grouped_products_and_their_gradients(kind, shape):
    weight, dense = random_weight(kind, (3, 40, 256), viewed_as=shape)
    _, rows, columns = dense.shape
    m_sizes = torch.tensor([2, 0, 3], dtype=torch.int32)
    x = torch.randn(5, columns)
    by_hand = torch.cat([x[:2] @ dense[0].T, x[2:] @ dense[2].T])
    torch.testing.assert_close(pw.grouped_linear(x, dense, m_sizes), by_hand)
    assert_same_function(lambda w, x: pw.grouped_linear(x, w, m_sizes), weight, dense, (5, columns))
    assert_same_function(lambda w, x: pw.grouped_linear(x, w.mT, m_sizes), weight, dense, (5, rows))
    assert_same_function(lambda w, x: torch.bmm(x, w.mT), weight, dense, (3, 2, columns))
    for stack in (weight, dense):
        assert pw.grouped_linear(x.bfloat16(), stack, m_sizes).dtype == torch.bfloat16
        for bad in ([2, 0, 2], [6, -1, 0], [5], [2.0, 0.0, 3.0]):
            with pytest.raises(pw.PackweightError, match="m_sizes"):
                pw.grouped_linear(x, stack, torch.tensor(bad))


@pytest.mark.parametrize(("kind", "shape"), MATRICES)
def test_embedding(kind, shape):
    weight, dense = random_weight(kind, viewed_as=shape)
    ids = torch.tensor([[0, len(dense) - 1, 3], [19, 3, 7]])
    for options in ({}, {"padding_idx": 3, "sparse": True}, {"max_norm": 1.5, "norm_type": 1.0}):
        torch.testing.assert_close(F.embedding(ids, weight, **options), F.embedding(ids, dense.clone(), **options))
    assert F.embedding(ids[:0], weight.half()).dtype == torch.float16
    with pytest.raises(pw.PackweightError, match="outside"):
        F.embedding(ids + 1, weight)


@pytest.mark.parametrize("kind", ["q4_k", "nf4"])
@pytest.mark.parametrize("kernel", [(4,), (2, 2), (1, 2, 2)])
def test_convolutions(kind, kernel):
    weight, dense = random_weight(kind, viewed_as=(40, 64, *kernel))
    size = (3,) * (len(kernel) - 1) + (5,)
    convolve, transposed = (getattr(F, f"{name}{len(kernel)}d") for name in ("conv", "conv_transpose"))
    assert_same_function(lambda w, x, b: convolve(x, w, b, padding=1), weight, dense, (1, 64, *size), 40)
    assert_same_function(lambda w, x: transposed(x, w, stride=2), weight, dense, (1, 40, *size))


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind):
    weight, dense = random_weight(kind)
    x, bias = torch.randn(3, 256, requires_grad=True), torch.randn(40, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = F.linear(x, weight, bias), F.linear(x.detach(), weight) + bias.bfloat16()
    for y in results:
        assert y.dtype == torch.bfloat16
        assert relative_error(y, F.linear(x, dense, bias)) < EXACT_TOLERANCE[torch.bfloat16]
    results[0].sum().backward()
    assert x.grad.dtype == bias.grad.dtype == torch.float32


def test_backward_keeps_the_precision_of_forward(monkeypatch):
    modes, linear = [], kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *args: modes.append(is_exact()) or linear(*args))
    y = F.linear(torch.randn(2, 256, requires_grad=True), random_weight("q4_k")[0])
    with pw.precision("fast"):
        y.sum().backward()
    assert modes == [True, True]


@pytest.mark.parametrize(("kind", "shape"), MATRICES[-3:])
def test_an_input_of_the_wrong_size_raises(kind, shape):
    with pytest.raises(pw.PackweightError, match="does not fit"):
        F.linear(torch.randn(2, 7), random_weight(kind, viewed_as=shape)[0])


def test_a_reshaped_weight_without_rows_or_experts_multiplies():
    weight, _ = random_weight("nf4", viewed_as=(4, 10, 100))
    assert torch.equal(torch.ones(3, 0) @ weight[0][:0], torch.zeros(3, 100))
    assert torch.bmm(torch.ones(0, 2, 10), weight[:0]).shape == (0, 2, 100)


def test_a_weight_multiplies_a_batch_from_the_left():
    """As in Mamba's time-step projection."""
    weight, dense = random_weight("q4_k")
    x = torch.randn(2, 3, 256, 5, requires_grad=True)
    with pw.precision("exact"):
        y = weight @ x
        (gradient,) = torch.autograd.grad(y.sum(), x)
    assert relative_error(y, dense @ x) < 1e-5
    assert relative_error(gradient, dense.sum(0)[:, None].expand_as(x)) < 1e-5


def test_transforms_that_the_kernels_would_miss_are_refused():
    weight, x = random_weight("q4_k")[0], torch.randn(3, 256)
    with pytest.raises(pw.PackweightError, match=r"torch\.func"):
        torch.vmap(lambda row: F.linear(row, weight))(x)
    warnings.filterwarnings("ignore", ".*torch.jit.script")  # from within make_dual
    with forward_ad.dual_level(), pytest.raises(pw.PackweightError, match="forward-mode"):
        F.linear(forward_ad.make_dual(x, x), weight)
