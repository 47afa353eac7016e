import json
import math
import shutil
import warnings

import pytest
import torch
from gguf_files import contents
from support import DATA, relative_error
from tiny_models import logits, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

import packweight as pw

MODELS = DATA / "gguf/models"
NAMES = sorted(path.stem for path in MODELS.glob("*.gguf"))
TEXT = "It's 2024: the  theatre's other lanterns,\nthe 1234 others"

pytestmark = pytest.mark.filterwarnings("ignore:the GGUF file gets no tokenizer")


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_model_saves_back(name, tmp_path):
    pw.save(pw.from_pretrained(MODELS / f"{name}.gguf", torch.bfloat16), tmp_path / "saved.gguf")
    assert contents(tmp_path / "saved.gguf") == contents(MODELS / f"{name}.gguf")


@pytest.mark.parametrize("name", ["gemma3n", "gemma4", "gemma4_experts"])
def test_models_whose_layers_differ_are_quantized_and_saved(name, tmp_path):
    model = pw.from_pretrained(DATA / f"gguf/converted/{name}.gguf")
    del model.gguf_keys  # as if it came from a folder
    with warnings.catch_warnings(action="ignore"):  # of rows that are shorter than a block
        pw.save(pw.quantize_model(model, "q8_0"), tmp_path / "x.gguf")
    ids = torch.arange(3, 20)[None]
    with pw.precision("exact"):
        assert relative_error(pw.from_pretrained(tmp_path / "x.gguf")(ids).logits, model(ids).logits) < 1e-5


@pytest.mark.parametrize("gone", [False, True])
@pytest.mark.parametrize("path", [MODELS / "qwen3.gguf", DATA / "gguf/converted/minicpm.gguf"])
def test_changes_after_loading_are_saved(path, gone, tmp_path):
    model = pw.from_pretrained(shutil.copy(path, tmp_path), rms_norm_eps=0.25)
    if gone:
        (tmp_path / path.name).unlink()
    model.model.norm.weight.data += 1
    model.config.max_position_embeddings = 77
    pw.save(model, tmp_path / "saved.gguf")
    again = pw.from_pretrained(tmp_path / "saved.gguf")
    assert (again.config.max_position_embeddings, again.config.rms_norm_eps) == (77, 0.25)
    assert torch.equal(again.model.norm.weight, model.model.norm.weight)


def test_the_source_file_may_be_gone(tmp_path):
    model = pw.from_pretrained(shutil.copy(MODELS / "llama.gguf", tmp_path))
    (tmp_path / "llama.gguf").unlink()
    pw.save(model, tmp_path / "saved.gguf")
    assert contents(tmp_path / "saved.gguf") == contents(MODELS / "llama.gguf")


@pytest.mark.parametrize("name", NAMES)
def test_a_new_model_gets_the_converters_keys_and_tensors(name, tmp_path):
    config = AutoConfig.for_model(**json.loads((MODELS / f"{name}.config.json").read_text()))
    pw.save(AutoModelForCausalLM.from_config(config), tmp_path / "new.gguf")
    (ours, _), (theirs, _) = contents(tmp_path / "new.gguf"), contents(MODELS / f"{name}.gguf")
    settings = [key for key in theirs if key.startswith(theirs["general.architecture"][1] + ".") and key in ours]
    assert len(settings) >= 6
    assert {key: ours[key] for key in settings} == {key: theirs[key] for key in settings}
    shapes = [
        {name: tensor["shape"] for name, tensor in pw.read_metadata(path)["tensors"].items()}
        for path in (tmp_path / "new.gguf", MODELS / f"{name}.gguf")
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe", "gpt_oss", "gpt2", "gemma2"])
def test_a_quantized_model_gives_the_same_logits_after_saving(model_type, tmp_path):
    # Older transformers would give Gemma 2 an attention that ignores its cap on logits.
    model = pw.quantize_model(tiny_model(model_type, attn_implementation="eager"), "q5_0")
    pw.save(model, tmp_path / "x.gguf")
    with pw.precision("exact"):
        assert relative_error(logits(pw.from_pretrained(tmp_path / "x.gguf")), logits(model)) < 1e-5


def test_an_unlisted_architecture_keeps_its_own_names(tmp_path):
    model = pw.quantize_model(tiny_model("stablelm"), "q8_0")
    with pytest.warns(UserWarning, match="only packweight reads"):
        pw.save(model, tmp_path / "x.gguf")
    with pw.precision("exact"):
        assert relative_error(logits(pw.from_pretrained(tmp_path / "x.gguf")), logits(model)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*only packweight reads")
def test_a_config_that_the_file_embeds_follows_the_model(tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    pw.save(tiny_model("stablelm"), first)
    pw.save(pw.from_pretrained(first, torch.bfloat16), second)
    assert contents(second) == contents(first)
    model = pw.from_pretrained(first)
    model.resize_token_embeddings(100, mean_resizing=False)
    pw.save(model, second)
    assert torch.equal(logits(pw.from_pretrained(second)), logits(model))


@pytest.mark.filterwarnings("ignore:.*only packweight reads")
def test_an_embedded_config_keeps_infinities_and_private_settings(tmp_path):
    model = tiny_model("opt", ffn_dim=64, word_embed_proj_dim=64, _remove_final_layer_norm=True, limit=math.inf)
    pw.save(model, tmp_path / "x.gguf")
    again = pw.from_pretrained(tmp_path / "x.gguf")
    assert again.config.limit == math.inf
    assert torch.equal(logits(again), logits(model))


def test_what_is_no_tokenizer_is_refused(tmp_path):
    for name in ("folder", "x.gguf"):
        with pytest.raises(pw.PackweightError, match="tokenizer= takes"):
            pw.save(tiny_model("llama"), tmp_path / name, tokenizer="gpt2")
