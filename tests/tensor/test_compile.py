import pytest
import torch
import torch.nn.functional as F
from tensor_support import random_weight
from torch import nn

import packweight as pw
from packweight import kernels
from packweight.kernels.precision import is_exact

pytestmark = pytest.mark.filterwarnings("error:.*dense copy")


class EveryLayer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table = nn.Parameter(random_weight(kind)[0])
        self.turned = nn.Parameter(random_weight(kind, (256, 256))[0].t())
        self.experts = nn.Parameter(random_weight(kind, (2, 256, 256))[0])
        self.kernel = nn.Parameter(random_weight(kind, viewed_as=(40, 256, 1))[0])
        self.bias = nn.Parameter(torch.randn(256))

    def forward(self, ids, m_sizes):
        x = torch.addmm(self.bias, F.embedding(ids, self.table), self.turned)
        x = pw.grouped_linear(x, self.experts, m_sizes)
        return F.linear(x, self.table) + F.conv1d(x.T, self.kernel).T


def inputs(count):
    return torch.randint(40, (count,)), torch.tensor([2, count - 2])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with pw.precision("exact"):
        yield


def test_one_graph_serves_every_batch_size_forward_and_backward():
    model = EveryLayer("nf4+exl2")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in ((3, "default"), (7, "fail_on_recompile")):
        batch = inputs(count)
        with torch.compiler.set_stance(stance):
            got, expected = compiled(*batch), model(*batch)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.bias) for y in (got, expected)))
    assert model.bfloat16().table.dtype == torch.bfloat16


def test_inductor_with_the_weight_as_an_argument():
    compiled = torch.compile(lambda x, weight: F.linear(x, weight), fullgraph=True, dynamic=True)
    # The last two differ in nothing but the meaning of their bytes.
    for kind, rows in (("higgs4_p2", 40), ("higgs4_p2", 24), ("q4_0", 40), ("iq4_nl", 40)):
        weight, x = random_weight(kind, (rows, 256))[0], torch.randn(5, 256)
        assert torch.equal(compiled(x, weight), F.linear(x, weight))


def test_a_compiled_graph_follows_the_current_mode_and_bytes(monkeypatch):
    modes, linear = [], kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *args: modes.append(is_exact()) or linear(*args))
    weight, x = nn.Parameter(random_weight("q8_0")[0]), torch.randn(2, 256)
    compiled = torch.compile(lambda x: F.linear(x, weight), fullgraph=True, backend="aot_eager")
    with pw.precision("fast"):
        compiled(x)
    weight.copy_(random_weight("q8_0", seed=1)[0])
    assert torch.equal(compiled(x), F.linear(x, weight))
    assert modes == [False, True, True]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    model, batch = EveryLayer("q4_k+exl2"), inputs(7)
    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(model, inputs(3), dynamic_shapes=shapes, strict=strict)
    torch.testing.assert_close(program.module()(*batch), model(*batch))
    lowered = program.run_decompositions()
    torch.export.save(lowered, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    torch.testing.assert_close(loaded.module()(*batch), model(*batch))
    assert sum(tensor.nbytes for tensor in loaded.state_dict.values()) == sum(p.nbytes for p in model.parameters())


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_jit_trace_records_the_product_and_not_its_result():
    weight, ids = random_weight("q8_0")[0], torch.tensor([1, 2])

    def forward(ids):
        return F.linear(F.embedding(ids, weight), weight)

    assert torch.equal(torch.jit.trace(forward, ids, check_trace=False)(ids + 5), forward(ids + 5))
