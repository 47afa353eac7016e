import hashlib
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import DATA, EXACT_TOLERANCE, relative_error

import packweight as pw
from packweight.formats.higgs import flute
from packweight.formats.higgs.matrix import unpack_indices

CASES = sorted(path.stem for path in (DATA / "higgs").glob("*.safetensors"))


class Golden:
    def __init__(self, name):
        file = DATA / "higgs" / f"{name}.safetensors"
        with safe_open(file, "pt") as opened:
            self.case = json.loads(opened.metadata()["case"])
        self.data = load_file(file)
        self.settings = self.case["quantization_config"]
        # Under a name whose number of inputs the config gives.
        self.stored = {key.replace("layer.", "q_proj."): t for key, t in self.data.items() if key.startswith("layer.")}
        self.tuning = self.settings["tune_metadata"].pop("layer")
        self.settings["tune_metadata"]["q_proj"] = self.tuning

    def folder(self, path):
        save_file(self.stored, path / "model.safetensors")
        config = {"hidden_size": self.case["in_features"], "quantization_config": self.settings}
        (path / "config.json").write_text(json.dumps(config))
        return path


def saved(path):
    return load_file(path / "model.safetensors"), json.loads((path / "config.json").read_text())["quantization_config"]


def same_bytes(one, other):
    return one.shape == other.shape and torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))


@pytest.mark.parametrize("name", CASES)
def test_golden_layer(name, tmp_path):
    golden = Golden(name)
    data, bits = golden.data, golden.settings["bits"]
    state = pw.load(golden.folder(tmp_path))
    weight = state["q_proj.weight"]
    assert (weight.format, *weight.shape) == (f"higgs{bits}", golden.case["out_features"], golden.case["in_features"])

    codes = unpack_indices(weight.parts[0])
    if golden.settings["p"] == 1:
        assert weight.parts[0].layout.codes == f"table{bits}"
        codes = torch.stack([codes >> bits, codes & 2**bits - 1], dim=-1)
    assert hashlib.sha256(codes.numpy().tobytes()).hexdigest() == golden.case["codes_sha256"]
    assert relative_error(weight.dequantize(torch.float32)[data["rows"]], data["expected_weight_rows"]) < 1e-5
    x, bias = data["x"].to(weight.dtype), state.get("q_proj.bias")
    with pw.precision("exact"):
        assert relative_error(F.linear(x, weight.tiled(), bias), data["expected_y"]) < EXACT_TOLERANCE[weight.dtype]


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_layer_is_saved_as_it_came(name, tmp_path):
    golden = Golden(name)
    state = pw.load(golden.folder(tmp_path))
    state["q_proj.weight"] = state["q_proj.weight"].tiled()
    pw.save(state, tmp_path / "copy")
    tensors, settings = saved(tmp_path / "copy")
    assert tensors.keys() == golden.stored.keys()
    assert all(same_bytes(tensors[key], golden.stored[key]) for key in tensors)
    assert tensors["q_proj.tables2"].dtype == tensors["q_proj.scales"].dtype
    assert settings == golden.settings | {"modules_to_not_convert": ["lm_head"]}


def test_the_layout_of_transformers_4_48(tmp_path):
    golden = Golden("b4_p2_tile32_fp16")
    del golden.settings["tune_metadata"]
    golden.stored["q_proj.num_sms_packed"] = torch.tensor(84, dtype=torch.int32)
    state = pw.load(golden.folder(tmp_path))
    assert list(state) == ["q_proj.weight"]
    dense = state["q_proj.weight"].dequantize(torch.float32)
    assert relative_error(dense[golden.data["rows"]], golden.data["expected_weight_rows"]) < 1e-5
    pw.save(state, tmp_path / "copy")
    tensors, settings = saved(tmp_path / "copy")
    assert all(same_bytes(tensors[key], tensor) for key, tensor in golden.stored.items())
    assert settings["tune_metadata"]["q_proj"]["num_sms"] == 84


def test_tile_heights_follow_the_template():
    assert [flute.tile_height(4, template) for template in (0, 15, 16, 47, 48, 111, 112)] == [
        64,
        64,
        32,
        32,
        64,
        64,
        32,
    ]
    assert [flute.tile_height(2, template) for template in (3, 4, 11, 12, 27, 28)] == [64, 32, 32, 64, 64, 32]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda golden: golden.tuning.update(template_id=36), "template_id 36"),
        (lambda golden: golden.tuning.update(template_id=0), "template_id 0"),
        (lambda golden: golden.tuning.update(template_id="8"), "template_id '8'"),
        (lambda golden: golden.settings.update(tune_metadata={}), "no template_id"),
        (lambda golden: golden.settings.update(hadamard_size=96), "hadamard_size=96"),
        (lambda golden: golden.settings.update(hadamard_size=32768), "whole rotations"),
        (lambda golden: golden.settings.update(bits=2), "should have shape"),
        (lambda golden: golden.settings.clear(), "quantization_config"),
        (lambda golden: golden.stored.pop("q_proj.scales"), "scales is missing"),
    ],
)
def test_what_cannot_be_decoded_for_sure_is_refused(damage, message, tmp_path):
    golden = Golden("b3_p2_tile32_bf16")
    damage(golden)
    with pytest.raises(pw.PackweightError, match=f"model.safetensors.*q_proj.*{message}"):
        pw.load(golden.folder(tmp_path))


@pytest.mark.parametrize(("bits", "p", "dtype"), [(2, 1, torch.float16), (3, 2, torch.bfloat16), (4, 2, torch.float16)])
def test_a_new_layer_is_saved_as_flute_expects(bits, p, dtype, tmp_path):
    weight = pw.quantize(torch.randn(512, 256).to(dtype), f"higgs{bits}", p=p, group_size=128)
    pw.save({"up.weight": weight}, tmp_path / "new")
    tensors, settings = saved(tmp_path / "new")
    assert {key: (tensor.dtype, *tensor.shape) for key, tensor in tensors.items()} == {
        "up.weight": (torch.int16, 32 * bits, 256),
        "up.scales": (dtype, 512, 2),
        "up.tables": (dtype, 2**bits),
        "up.tables2": (dtype, 2**bits, 2**bits, 2),
    }
    tuning = {"M": 1, "N": 512, "K": 256, "num_bits": bits, "group_size": 128, "num_sms": 108, "dtype": str(dtype)}
    assert settings == {
        "quant_method": "higgs",
        "bits": bits,
        "p": p,
        "hadamard_size": 256,
        "group_size": 128,
        "modules_to_not_convert": ["lm_head"],
        "tune_metadata": {"up": tuning | {"device": "cuda:0", "template_id": 32 if bits == 4 else 8}},
    }
    assert torch.equal(pw.load(tmp_path / "new")["up.weight"].dequantize(), weight.dequantize())


def test_experts_that_were_tuned_differently_stack(tmp_path):
    golden = Golden("b4_p2_tile64_bf16_bias")
    first = pw.load(golden.folder(tmp_path))["q_proj.weight"]
    golden.tuning["template_id"] = 32
    golden.stored["q_proj.scales"][0, 0] *= 2
    second = pw.load(golden.folder(tmp_path))["q_proj.weight"]
    stack = torch.stack([first.tiled(), second.tiled()])
    assert stack.format == "higgs4"
    assert torch.equal(stack.dequantize(), torch.stack([first.dequantize(), second.dequantize()]))
