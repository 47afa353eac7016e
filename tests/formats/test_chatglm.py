import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import DATA, EXACT_TOLERANCE, encode, relative_error

import packweight as pw

CASES = sorted((DATA / "chatglm").glob("*.safetensors"))
each_case = pytest.mark.parametrize("file", CASES, ids=lambda file: file.stem)


def loaded(file, folder):
    shutil.copy(file, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_bit": int(file.stem[3])}))
    return pw.load(folder)


@each_case
def test_golden_layers_decode_exactly_and_multiply(file, tmp_path):
    state = loaded(file, tmp_path)
    weight, bias = state["layer.weight"].tiled().float(), state.get("layer.bias")
    assert torch.equal(weight.dequantize(), state["expected_weight"])
    with pw.precision("exact"):
        y = F.linear(state["x"].float(), weight, None if bias is None else bias.float())
    assert relative_error(y, state["expected_y"]) < EXACT_TOLERANCE[torch.float32]


@each_case
def test_saving_restores_the_loaded_bytes(file, tmp_path):
    pw.save(loaded(file, tmp_path), tmp_path / "again")
    original, again = load_file(file), load_file(tmp_path / "again/model.safetensors")
    torch.testing.assert_close(again, original, rtol=0, atol=0)
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_bit"] == int(file.stem[3])


@pytest.mark.parametrize("file", [file for file in CASES if "all_bytes" not in file.stem], ids=lambda file: file.stem)
def test_quantizing_gives_chatglms_bytes_without_its_wrap(file, tmp_path):
    golden = load_file(file)
    pw.save({"layer.weight": pw.quantize(golden["source_weight"], file.stem[:4])}, tmp_path)
    ours, expected = load_file(tmp_path / "model.safetensors"), golden["layer.weight"]
    if file.stem.startswith("int8"):
        expected = torch.where(expected == -128, 127 * golden["source_weight"].sign().to(torch.int8), expected)
    assert torch.equal(ours["layer.weight"], expected)
    torch.testing.assert_close(ours["layer.weight_scale"], golden["layer.weight_scale"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["int4", "int8", "nf4", "fp4"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantizing_stays_on_the_weights_device(name, device):
    assert encode(torch.ones(2, 8, 64, device=device), name).rows.device.type == device


def test_int4_needs_an_even_number_of_inputs():
    with pytest.raises(pw.PackweightError, match="even"):
        pw.quantize(torch.randn(4, 33), "int4")


def test_the_width_is_never_guessed():
    with pytest.raises(pw.PackweightError, match=r"layer\.weight.*quantization_bit"):
        pw.load(CASES[0])
