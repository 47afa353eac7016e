"""What a released version stored must open for ever."""

import shutil

import pytest
import torch
from support import DATA, relative_error
from transformers import AutoModelForCausalLM

import packweight as pw

RELEASED = DATA / "released"
EXPECTED = torch.load(RELEASED / "expected.pt", weights_only=True)


@pytest.fixture(scope="module")
def stored():
    return torch.load(RELEASED / "tensors.pt", weights_only=True) | pw.load(RELEASED / "higgs_extension")


@pytest.mark.parametrize("name", EXPECTED)
def test_pickles_and_the_higgs_extension_keep_their_values(stored, name):
    weight, (*description, row_sums) = stored[name], EXPECTED[name]
    assert [weight.format, weight.shape, weight.dtype] == description
    assert isinstance(weight, torch.nn.Parameter) == (name == "parameter")
    dense = weight.dequantize(torch.float32).double()
    assert relative_error(dense @ torch.arange(dense.shape[-1], dtype=torch.float64).cos(), row_sums) < 1e-6


@pytest.mark.usefixtures("exact")
def test_a_folder_in_our_own_layout_keeps_its_logits():
    expected = torch.load(RELEASED / "own_layout_logits.pt", weights_only=True)
    for load in (pw.from_pretrained, AutoModelForCausalLM.from_pretrained):
        assert relative_error(load(RELEASED / "own_layout")(torch.arange(3, 11)[None]).logits, expected) < 1e-5


def test_a_later_version_of_our_layout_is_refused(tmp_path):
    config = shutil.copytree(RELEASED / "own_layout", tmp_path / "later") / "config.json"
    config.write_text(config.read_text().replace('"version": 1', '"version": 2'))
    for load in (pw.load, pw.from_pretrained, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(pw.PackweightError, match=r"version 2 .* upgrade packweight"):
            load(config.parent)


@pytest.mark.filterwarnings("ignore:.*own names")
@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_file_with_its_models_own_names_opens_and_is_saved_again(name, tmp_path):
    expected, ids = torch.load(RELEASED / "encoders.pt", weights_only=True)[name], torch.arange(8)[None]
    pw.save(pw.from_pretrained(RELEASED / f"{name}.gguf"), tmp_path / "x.gguf")
    for model in map(pw.from_pretrained, (RELEASED / f"{name}.gguf", tmp_path / "x.gguf")):
        found = model(ids).pooler_output if name == "bert" else model(ids, decoder_input_ids=ids).logits
        assert relative_error(found, expected) < 1e-5
