"""Whole T5 models against transformers' logits: llama.cpp's files here, and ours in llama.cpp."""

import pytest
import torch
import transformers
from gguf_files import read_gguf, write_gguf
from llama_cpp_server import LlamaCpp
from llama_cpp_vocabulary import ids_in_llama_cpp
from safetensors.torch import load_file
from support import DATA, relative_error
from tiny_embedders import WHOLE_T5, whole_t5

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

FILES = DATA / "gguf" / "embedders"
EXPECTED = load_file(FILES / "expected.safetensors")
IDS = EXPECTED["input_ids"]

pytestmark = [pytest.mark.usefixtures("exact", "no_gradients"), pytest.mark.filterwarnings("ignore:.*no tokenizer")]


def logits(model):
    return model(IDS, decoder_input_ids=IDS[:, :8]).logits


@pytest.mark.parametrize("name", WHOLE_T5)
def test_the_converters_file_keeps_its_logits_on_every_way(name, tmp_path):
    model = pw.from_pretrained(FILES / f"{name}.gguf")
    pw.save(model, tmp_path / "x.gguf")
    quantize_checkpoint(tmp_path / "x.gguf", tmp_path / "folder", "f32")
    for each in (model, pw.from_pretrained(tmp_path / "x.gguf"), pw.from_pretrained(tmp_path / "folder")):
        assert relative_error(logits(each), EXPECTED[name]) < 1e-5
        assert each.generate(IDS, max_new_tokens=2)[0, 0] == 0


def test_a_copy_of_the_embedding_as_head_does_not_hide_the_first_t5s_scale(tmp_path):
    keys, tensors = read_gguf(FILES / "t5.gguf")
    file = write_gguf(tmp_path / "x.gguf", keys, tensors | {"output.weight": tensors["token_embd.weight"]})
    assert relative_error(logits(pw.from_pretrained(file)), EXPECTED["t5"]) < 1e-5


@pytest.mark.parametrize(("setting", "value"), [("relative_attention_max_distance", 64), ("feed_forward_proj", "gelu")])
def test_what_llama_cpp_would_compute_differently_is_refused(setting, value, tmp_path):
    with pytest.raises(pw.PackweightError, match=r"cannot state.*(max_distance|dense_act_fn)"):
        pw.save(whole_t5("t5", **{setting: value}), tmp_path / "x.gguf")


def test_a_file_without_the_decoder_is_an_encoder(tmp_path):
    keys, tensors = read_gguf(FILES / "flan_t5.gguf")
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(("dec.", "output."))}
    states = pw.from_pretrained(write_gguf(tmp_path / "x.gguf", keys, kept))(IDS).last_hidden_state
    assert relative_error(states, whole_t5("flan_t5").encoder(IDS).last_hidden_state) < 1e-5


def test_a_deeper_decoder_is_for_packweight_alone(tmp_path):
    with pytest.warns(UserWarning, match="only packweight reads.*num_decoder_layers"):
        pw.save(model := whole_t5("t5", num_decoder_layers=3), tmp_path / "x.gguf")
    assert relative_error(logits(pw.from_pretrained(tmp_path / "x.gguf")), logits(model)) < 1e-5


@pytest.mark.parametrize("compared", [False, pytest.param(True, marks=pytest.mark.peers)])
@pytest.mark.parametrize(
    ("name", "changes"),
    [*((name, {}) for name in WHOLE_T5), ("t5", {"tie_word_embeddings": False})],
)
def test_our_file_keeps_the_logits(name, changes, compared, tmp_path):
    pw.save(model := whole_t5(name, **changes), file := tmp_path / "x.gguf")
    assert pw.read_metadata(file)["metadata"]["general.architecture"] == "t5"
    assert relative_error(logits(pw.from_pretrained(file)), logits(model)) < 1e-5
    if compared:
        pytest.importorskip("llama_cpp")
        with LlamaCpp() as llama_cpp:
            theirs = llama_cpp.outputs(file, IDS[0].tolist(), decoder_ids=IDS[0, :8].tolist())
        assert theirs is not None, llama_cpp.complaint(file)
        assert relative_error(torch.tensor(theirs), logits(model)[0]) < 3e-3  # its GELU is a table of float16 values


@pytest.mark.hub
@pytest.mark.peers
def test_llama_cpp_translates_with_our_flan_t5(tmp_path):
    pytest.importorskip("llama_cpp")
    name, text = "google/flan-t5-small", "Translate to German: The house is big."
    ids = pw.load_tokenizer(name)(text, return_tensors="pt").input_ids
    answer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(ids, max_new_tokens=12)
    file = quantize_checkpoint(name, tmp_path / "x.gguf", "q8_0")
    assert torch.equal(pw.from_pretrained(file).generate(ids, max_new_tokens=12), answer)
    with LlamaCpp() as llama_cpp:
        theirs = llama_cpp.outputs(file, *ids_in_llama_cpp(file, [text]), decoder_ids=answer[0, :-1].tolist())
    assert theirs.argmax(-1).tolist() == answer[0, 1:].tolist()
