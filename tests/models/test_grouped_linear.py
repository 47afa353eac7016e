"""The layer of fused experts, against the state dicts and outputs of Moondream 3's own."""

import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import DATA, relative_error
from torch import nn

import packweight as pw

CASES = sorted(path.stem for path in (DATA / "bnb4").glob("moe_*.safetensors"))


def golden(case):
    tensors = load_file(DATA / "bnb4" / f"{case}.safetensors")
    return tensors, {key: value for key, value in tensors.items() if key.startswith("layer.")}


def holder(weight, **options):
    experts, outputs, inputs = weight.shape
    return nn.ModuleDict({"layer": pw.GroupedLinear(inputs, outputs, experts, dtype=weight.dtype, **options)})


def comparable(state):
    return {k: json.loads(bytes(v.tolist())) if "quant_state" in k else (v.dtype, v.tolist()) for k, v in state.items()}


@pytest.mark.parametrize(("device", "assign"), [("cpu", False), ("meta", False), ("meta", True)])
@pytest.mark.parametrize("case", CASES)
def test_their_state_dict_loads_runs_and_comes_back(case, device, assign):
    tensors, state = golden(case)
    model, keys = holder(tensors["expected_weight"], device=device), list(state)
    model.load_state_dict(state, assign=assign)
    assert list(state) == keys and isinstance(model.layer.weight, pw.PackedTensor)
    assert torch.equal(model.layer.weight.dequantize(), tensors["expected_weight"])
    with pw.precision("exact"):
        torch.testing.assert_close(model.layer(tensors["x"].float(), tensors["m_sizes"]), tensors["expected_y"])
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert comparable(each.state_dict()) == comparable(state)


@pytest.mark.parametrize("missing", ["", ".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4", ".nested_absmax"])
def test_an_incomplete_state_dict_changes_nothing(missing):
    tensors, state = golden("moe_nf4_bf16_nested")
    del state[f"layer.weight{missing}"]
    model = holder(tensors["expected_weight"])
    before = model.layer.weight.clone()
    with pytest.raises(pw.PackweightError, match=r"layer\.weight.*incomplete"):
        model.load_state_dict(state)
    assert torch.equal(model.layer.weight, before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_dense_weight_fills_a_layer_on_meta(assign):
    model = holder(weight := torch.randn(3, 32, 64), device="meta")
    model.load_state_dict({"layer.weight": weight}, assign=assign)
    assert torch.equal(model.layer.weight, weight) and model.layer.weight.requires_grad


def test_another_shape_is_reported():
    tensors, state = golden(CASES[0])
    with pytest.raises(RuntimeError, match="size mismatch for layer"):
        holder(tensors["expected_weight"][1:]).load_state_dict(state)


@pytest.mark.parametrize(("format", "path"), [("nf4", "folder"), ("q4_k", "experts.gguf")])
def test_quantizing_saving_and_loading(format, path, tmp_path):
    model = pw.quantize_model(holder(weight := torch.empty(3, 32, 256)), format)
    pw.save(model, tmp_path / path)
    copied = holder(weight)
    copied.load_state_dict(model.state_dict())
    for each in (copied, pw.load_into(holder(weight, device="meta"), tmp_path / path)):
        assert each.layer.weight.format == format
        assert torch.equal(each.layer.weight.dequantize(), model.layer.weight.dequantize())


def test_lora_learns_as_on_dense_experts():
    packed = pw.quantize_model(holder(torch.empty(3, 32, 64)), "nf4")
    x, m_sizes, results = torch.randn(5, 64), torch.tensor([2, 0, 3]), []
    for model in (pw.dequantize_model(copy.deepcopy(packed)), packed):
        torch.manual_seed(0)
        lora = LoraConfig(r=2, target_modules=[], target_parameters=["layer.weight"], init_lora_weights=False)
        model = get_peft_model(model, lora)
        with pw.precision("exact"):
            (y := model.layer(x, m_sizes)).square().sum().backward()
        results.append([y, *(each.grad for each in model.parameters() if each.requires_grad)])
    assert len(results[0]) == 3 and max(map(relative_error, *results)) < 1e-5
