"""What a written folder must say for the runtime that it is meant for."""

import json

import pytest
import torch
import transformers
from model_types import load_with_bitsandbytes, tiny_model_of
from support import relative_error
from tiny_models import logits, packed_formats, tiny_model

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

pytestmark = pytest.mark.usefixtures("exact", "bitsandbytes_as_reference")

ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "longrope": {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, **ORIGINAL},
}


def saved_exl2(model, folder):
    for parameter in model.parameters():
        parameter.data = parameter.half().float()  # EXL2 stores float16
    pw.save(pw.quantize_model(model, "exl2"), folder)
    again = pw.from_pretrained(folder)
    assert relative_error(logits(again), logits(model)) < 1e-5
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", SCALINGS)
def test_exl2_folders_state_rope_in_the_keys_that_exllamav2_reads(kind, tmp_path):
    model_type, partial = ("phi3", {"partial_rotary_factor": 0.5}) if kind == "longrope" else ("llama", {})
    rope = {"rope_type": kind, "type": kind, "rope_theta": 777.0, **SCALINGS[kind], **partial}
    sizes = {"max_position_embeddings": 64} | (ORIGINAL if partial else {})
    settings = saved_exl2(tiny_model(model_type, rope_parameters=rope, **sizes), tmp_path)
    assert settings.items() >= ({"rope_theta": 777.0} | partial | sizes).items()
    assert settings.get("rope_scaling") == (None if kind == "default" else {"rope_type": kind, **SCALINGS[kind]})


def test_exl2_folders_of_gemma_3_state_the_rope_of_its_full_layers(tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0}
    rope = {"full_attention": scaling | {"rope_theta": 777.0}, "sliding_attention": {"rope_theta": 10000.0}}
    layers = {"num_hidden_layers": 2, "layer_types": list(rope), "head_dim": 32}
    settings = saved_exl2(tiny_model("gemma3_text", rope_parameters=rope, **layers), tmp_path)
    assert (settings["rope_theta"], settings["rope_scaling"]) == (777.0, scaling)


def test_skipped_layers_are_listed_by_the_names_that_transformers_gives_them(tmp_path):
    model, run = tiny_model_of("vision", "llava")
    pw.save(pw.quantize_model(model, "nf4", skip=["layers.0.mlp", "linear_1"]), tmp_path)
    stock = load_with_bitsandbytes(type(model), tmp_path)
    replaced = {f"{name}.weight" for name, layer in stock.named_modules() if type(layer).__name__ == "Linear4bit"}
    assert replaced == packed_formats(model).keys()
    torch.testing.assert_close(run(stock), run(model), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model_type", ["marian", "t5"])
def test_16_bit_checkpoints_quantize_to_folders_that_transformers_runs(model_type, tmp_path):
    model, run = tiny_model_of("seq2seq", model_type)
    model.half().save_pretrained(tmp_path / "dense")
    quantize_checkpoint(tmp_path / "dense", tmp_path / "nf4", "nf4")
    got, expected = (
        run(load_with_bitsandbytes(type(model), tmp_path / "nf4")),
        run(pw.from_pretrained(tmp_path / "nf4")),
    )
    assert relative_error(got["forward"], expected["forward"]) < 1e-2


def test_layers_that_transformers_cannot_run_packed_are_saved_dense_unless_extended(tmp_path):
    model = pw.quantize_model(tiny_model("falcon"), "nf4")
    with pytest.warns(UserWarning, match="cannot run it packed.*extended=True"):
        pw.save(model, tmp_path / "plain")
    assert relative_error(logits(type(model).from_pretrained(tmp_path / "plain")), logits(model)) < 1e-5
    pw.save(model, tmp_path / "extended", extended=True)
    assert packed_formats(pw.from_pretrained(tmp_path / "extended")) == packed_formats(model) != {}


@pytest.mark.parametrize("model_type", ["gpt_oss", "mixtral"])
def test_transformers_never_runs_packed_experts_as_random_ones(model_type, tmp_path):
    model = pw.quantize_model(tiny_model(model_type), "nf4")
    with pytest.warns(UserWarning, match='skip="experts"'):
        pw.save(model, tmp_path)
    assert packed_formats(pw.from_pretrained(tmp_path)) == packed_formats(model)
    if model_type == "gpt_oss":  # it would not notice the missing experts, so the config sends it to our quantizer
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
        assert relative_error(logits(opened), logits(model)) < 1e-5
    else:
        with pytest.raises((RuntimeError, ValueError)):
            logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu"))
