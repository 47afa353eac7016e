import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import relative_error
from tiny_models import IDS, MIXTURES, dense_twin, logits, packed_formats, tiny_model
from torch import nn

import packweight as pw
from packweight.models.experts import use_packed_experts

pytestmark = [pytest.mark.filterwarnings("error:.*dense copy"), pytest.mark.usefixtures("exact")]


@pytest.mark.parametrize("model_type", MIXTURES)
def test_packed_experts_match_the_stock_model(model_type):
    model = pw.quantize_model(tiny_model(model_type), "q8_0")
    names = packed_formats(model)
    assert sum(name.endswith(("experts.gate_up_proj", "experts.down_proj")) for name in names) == 2
    assert not any(name.endswith(("gate.weight", "router.weight", "norm.weight", "bias")) for name in names)
    expected = logits(dense_twin(model))
    assert relative_error(logits(model), expected) < 1e-5

    pw.dequantize_model(model)
    assert all(type(weight) is nn.Parameter and weight.is_contiguous() for weight in model.parameters())
    assert all(module.config is model.config for module in model.modules() if hasattr(module, "has_gate"))
    assert relative_error(logits(model), expected) < 1e-6


@pytest.fixture(scope="module")
def blocks():
    model = pw.quantize_model(tiny_model("gpt_oss"), "q8_0")
    twin = dense_twin(model)
    twin.set_experts_implementation("eager")
    return model.model.layers[0].mlp.experts, twin.model.layers[0].mlp.experts


@given(tokens=st.integers(1, 20), top_k=st.integers(1, 4), crowded=st.booleans())
def test_any_routing_gives_the_stock_outputs_and_gradients(blocks, tokens, top_k, crowded):
    index = (torch.rand(tokens, 4) + crowded * torch.arange(4)).topk(top_k).indices
    x, weights = torch.randn(tokens, 64, requires_grad=True), torch.rand(tokens, top_k, requires_grad=True)
    outputs = [block(x, index, weights) for block in blocks]
    got, expected = ((y, *torch.autograd.grad(y.square().sum(), (x, weights))) for y in outputs)
    assert max(map(relative_error, got, expected)) < 1e-5


def test_no_tokens(blocks):
    assert blocks[0](torch.zeros(0, 64), torch.zeros(0, 2, dtype=torch.long), torch.zeros(0, 2)).shape == (0, 64)


def test_no_value_is_read_on_the_host(blocks):
    block = copy.deepcopy(blocks[0]).to("meta")
    x, index = torch.empty(5, 64, device="meta"), torch.empty(5, 2, dtype=torch.long, device="meta")
    assert block(x, index, index.float()).shape == (5, 64)


def test_gate_and_up_of_different_types_beside_a_dense_stack():
    model = tiny_model("qwen3_moe")
    experts = model.model.layers[0].mlp.experts
    gate, up = experts.gate_up_proj.detach().chunk(2, dim=1)
    joined = torch.cat([pw.quantize(gate, "q4_0"), pw.quantize(up, "q8_0")], dim=1)
    experts.gate_up_proj = nn.Parameter(joined, requires_grad=False)
    use_packed_experts(model)
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-5


def test_copies_keep_running_packed():
    model = pw.quantize_model(tiny_model("mixtral"), "q4_0")
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 64)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
    assert torch.equal(pickle.loads(pickle.dumps(block))(x), block(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_generation_in_half_precision(dtype):
    model = pw.quantize_model(tiny_model("granitemoe").to(dtype), "q8_0")
    assert logits(model).dtype == dtype
    assert model.generate(IDS[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 12)
