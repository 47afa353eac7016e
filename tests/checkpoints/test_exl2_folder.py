import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import DATA, EXACT_TOLERANCE, relative_error

import packweight as pw
from packweight.formats import planar

CASES = sorted(path.stem for path in (DATA / "exl2").glob("*.safetensors"))


def golden(name):
    """The case, and its stored tensors under a name whose number of outputs a config gives."""
    data = load_file(DATA / "exl2" / f"{name}.safetensors")
    return data, {key.replace("layer.", "lm_head."): t for key, t in data.items() if key.startswith("layer.")}


def load(stored, path, outputs=None):
    save_file(stored, path / "output.safetensors")
    (path / "config.json").write_text(json.dumps({"vocab_size": outputs}))
    return pw.load(path)


def assert_saves_as(state, stored, path):
    pw.save(state, path / "copy")
    tensors = load_file(path / "copy" / "output.safetensors")
    assert tensors.keys() == stored.keys()
    for key, tensor in stored.items():
        assert tensors[key].dtype == tensor.dtype
        assert torch.equal(tensors[key].view(torch.uint8), tensor.view(torch.uint8)), key


@pytest.mark.parametrize("name", CASES)
def test_golden_layer(name, tmp_path):
    data, stored = golden(name)
    with safe_open(DATA / "exl2" / f"{name}.safetensors", "pt") as opened:
        case = json.loads(opened.metadata()["case"])
    outputs, columns = case["out_features"], case["in_features"]
    state = load(stored, tmp_path, outputs)
    weight = state["lm_head.weight"]
    assert torch.equal(weight.dequantize(), data["expected_weight"])

    runs = weight.parts[0].section("runs")
    zeros = torch.tensor([128, 32, 16, 8, 4, 2]).repeat_interleave(32 * runs)
    codes = (planar.decode_values(weight.parts[0]) + zeros)[:, :columns]
    assert torch.equal(codes.T.byte(), data["expected_codes"][:, :outputs])

    state["lm_head.weight"] = weight.tiled()
    for dtype in (torch.float32, torch.float16):
        bias = state["lm_head.bias"].to(dtype) if "lm_head.bias" in state else None
        with pw.precision("exact"):
            y = F.linear(data["x"].to(dtype), state["lm_head.weight"].to(dtype), bias)
        assert relative_error(y, data["expected_y"]) < EXACT_TOLERANCE[dtype]
    assert_saves_as(state, stored, tmp_path)


def test_without_a_size_in_the_config_padding_stays_and_is_zero(tmp_path):
    data, stored = golden("head_padded_out")
    dense = load(stored, tmp_path)["lm_head.weight"].dequantize()
    assert torch.equal(dense, F.pad(data["expected_weight"], (0, 0, 0, 96 - 75)))


def test_arbitrary_scales_of_padding_and_a_padded_bias_survive(tmp_path):
    _, stored = golden("padded_by_packer")
    stored["lm_head.q_scale"][:, -1] = torch.tensor([0x1234, 0x56789, 7])
    stored["lm_head.bias"] = F.pad(torch.randn(44), (0, 20)).half()
    state = load(stored, tmp_path, outputs=44)
    assert state["lm_head.bias"].shape == (44,)
    assert_saves_as(state, stored, tmp_path)


def test_a_stored_q_perm_is_ignored(tmp_path):
    data, stored = golden("b4_g32")
    state = load(stored | {"lm_head.q_perm": torch.zeros(160, dtype=torch.int16)}, tmp_path)
    assert list(state) == ["lm_head.weight"]
    assert torch.equal(state["lm_head.weight"].dequantize(), data["expected_weight"])


def test_experts_with_different_groups_stack_and_come_back(tmp_path):
    cases = [golden(name) for name in ("b4_g32", "b8_g32", "short_last_b5")]
    stored = {key.replace("lm_head", str(at)): t for at, (_, layer) in enumerate(cases) for key, t in layer.items()}
    stack = torch.stack([weight.tiled() for _, weight in sorted(load(stored, tmp_path).items())])
    assert stack.format == "exl2"
    assert torch.equal(stack.dequantize(), torch.stack([data["expected_weight"] for data, _ in cases]))
    assert_saves_as({f"{at}.weight": stack[at] for at in range(3)}, stored, tmp_path)


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("q_invperm", 0, 352, "not a permutation"),
        ("q_invperm", slice(0, 2), 5, "not a permutation"),
        ("q_groups", 0, 7, "widths"),
        ("q_groups", 6, 8, "widths"),
        ("q_groups", 3, 5, "group of 5 words"),
        ("q_groups", 5, -3, "group of -9 words"),
        ("q_groups", 1, -6, "does not cover"),
        ("q_groups", 0, 3, "does not cover"),
    ],
)
def test_damaged_tables_are_refused(field, index, value, message, tmp_path):
    _, stored = golden("mixed_632")
    stored[f"lm_head.{field}"][index] = value
    with pytest.raises(pw.PackweightError, match=f"output.safetensors.*lm_head.*{message}"):
        load(stored, tmp_path)


@pytest.mark.parametrize("field", ["q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm"])
def test_a_short_tensor_is_refused(field, tmp_path):
    _, stored = golden("mixed_632")
    stored[f"lm_head.{field}"] = stored[f"lm_head.{field}"][:-1]
    with pytest.raises(pw.PackweightError, match="lm_head"):
        load(stored, tmp_path)
