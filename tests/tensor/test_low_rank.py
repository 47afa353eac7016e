import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import relative_error

import packweight as pw
from packweight.tensor.low_rank import LowRankSum, Update, _looped_product, _masked_product


@pytest.fixture(autouse=True)
def exact():
    with pw.precision("exact"):
        yield


def by_rows(x, stack, m_sizes):
    return torch.einsum("si,soi->so", x, stack.repeat_interleave(m_sizes, dim=0))


def assert_same_with_gradients(got, expected, inputs):
    results = [(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (got, expected)]
    assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.parametrize("product", [_looped_product, _masked_product])
@given(counts=st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(any), rank=st.integers(1, 3))
def test_grouped_low_rank_products(product, counts, rank):
    m_sizes = torch.tensor(counts)
    shapes = (sum(counts), 12), (len(counts), 7, rank), (len(counts), rank, 12)
    x, left, right = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_same_with_gradients(product(x, left, right, m_sizes), by_rows(x, left @ right, m_sizes), inputs)


def test_baddbmm_on_a_packed_stack_is_lazy():
    weight, m_sizes = pw.quantize(torch.randn(3, 16, 32), "q8_0"), torch.tensor([2, 0, 3])
    shapes = (5, 32), (3, 16, 2), (3, 2, 32)
    x, left, right = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    adapted = torch.baddbmm(torch.baddbmm(weight, left, right, alpha=0.5), left, right)
    assert isinstance(adapted, LowRankSum)
    expected = by_rows(x, weight.dequantize() + 1.5 * left @ right, m_sizes)
    assert_same_with_gradients(pw.grouped_linear(x, adapted, m_sizes), expected, inputs)


@pytest.mark.filterwarnings("error")
def test_a_matrix_multiplies_lazily_and_is_dense_for_the_rest():
    weight, bias = pw.quantize(torch.randn(16, 32), "q8_0"), torch.randn(16)
    x, left, right = inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 32), (16, 2), (2, 32))]
    adapted = LowRankSum(weight, [Update(left, right, 2.0)])

    def dense():
        return weight.dequantize() + 2 * left @ right

    assert_same_with_gradients(F.linear(x, adapted, bias), F.linear(x, dense(), bias), inputs)
    assert_same_with_gradients(x @ adapted.T, x @ dense().T, inputs)
    with pytest.warns(UserWarning, match="dense copy"):
        assert_same_with_gradients(adapted[:5] * x, dense()[:5] * x, inputs)
