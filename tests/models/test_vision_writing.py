"""A vision tower goes into an mmproj file that computes what its source did, here and in llama.cpp."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
import transformers
from gguf_files import dense, quantized, read_gguf, write_gguf
from mtmd_runner import mtmd_logits
from support import DATA, relative_error
from tiny_vision import (
    FAMILIES,
    QUESTION,
    inputs_of,
    last_logits,
    picture,
    save_folder,
    stock_processor,
    tiny_vision_model,
)
from tiny_vision import importable_processor as importable_processor

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

pytestmark = pytest.mark.usefixtures("exact", "importable_processor")

FILES = DATA / "gguf" / "vision"


def sampled(*always):
    """The other families run with the full sweeps."""
    return [pytest.param(name, marks=[] if name in always else pytest.mark.peers) for name in FAMILIES]


def error_against(model, family, path, stock=None):
    image = picture(family).resize((90, 70))
    got = last_logits(pw.from_pretrained(path, mmproj=True), inputs_of(pw.load_processor(path), image))
    return relative_error(got, last_logits(model, inputs_of(stock or stock_processor(family), image)))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("family", sampled("idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl"))
def test_the_file_holds_what_llama_cpps_converter_writes(family, tmp_path):
    model = save_folder(family, tmp_path / "source")
    quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "f32")
    (keys, ours), (their_keys, theirs) = map(read_gguf, (tmp_path / "mmproj-x.gguf", FILES / f"mmproj-{family}.gguf"))
    assert ours.keys() == theirs.keys()
    assert all(np.allclose(ours[name], dense(theirs[name]), rtol=0, atol=1e-7) for name in ours)
    shared = [key for key in their_keys if key.startswith("clip.") and key != "clip.vision.projector_type"]
    assert {key: keys[key] for key in shared} == {key: their_keys[key] for key in shared}
    assert error_against(model, family, tmp_path / "x.gguf") < 1e-4


@pytest.mark.peers
@pytest.mark.parametrize(("route", "tolerance"), [("f32", 1e-3), ("f16", 5e-3), ("q8_0", 4e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_sees_what_the_source_does(family, route, tolerance, tmp_path):
    pytest.importorskip("llama_cpp")
    save_folder(family, tmp_path / "source")
    model, processor = pw.from_pretrained(tmp_path / "source", format=route), stock_processor(family)
    if route == "f16":
        quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", route)
    else:
        pw.save(model, tmp_path / "x.gguf")
    # llama.cpp leaves out the blank lines around Gemma 3's image.
    gap = "\n\n" * (family == "gemma3")
    files = tmp_path / "x.gguf", tmp_path / "mmproj-x.gguf"
    theirs = mtmd_logits(*files, picture(family), f"user:{gap}", f"{gap}{QUESTION};assistant:")
    expected = last_logits(model, inputs_of(processor, picture(family)))[-1]
    # Its GELU is a table of float16 values, and it rounds activations to the weights' type.
    assert relative_error(torch.tensor(theirs), expected) < tolerance


@pytest.mark.parametrize("family", sampled("gemma4"))
def test_a_packed_model_keeps_its_tower_and_processor(family, tmp_path):
    changes = {"resample": 0, "rescale_factor": 0.003}
    save_folder(family, tmp_path / "source", **changes)
    model, stock = pw.from_pretrained(tmp_path / "source", format="q8_0"), stock_processor(family, **changes)
    pw.save(model, tmp_path / "x.gguf")
    assert "q8_0" in {info["format"] for info in pw.read_metadata(tmp_path / "mmproj-x.gguf")["tensors"].values()}
    again = pw.from_pretrained(tmp_path / "x.gguf", mmproj=True)
    pw.save(again, tmp_path / "y.gguf")
    assert error_against(model, family, tmp_path / "y.gguf", stock) < 1e-4
    pw.save(pw.dequantize_model(again), tmp_path / "folder")
    assert error_against(model, family, tmp_path / "folder", stock) < 1e-4


def test_smolvlm_2_is_written_as_the_model_that_it_equals(tmp_path):
    model = save_folder("idefics3", tmp_path / "source", tiny_vision_model("idefics3", "smolvlm"))
    quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "f32")
    assert error_against(model, "idefics3", tmp_path / "x.gguf") < 1e-4
    assert error_against(model, "idefics3", tmp_path / "source") < 1e-4
    if not transformers.is_torchvision_available():
        with pytest.raises(pw.PackweightError, match="takes no videos"):
            pw.load_processor(tmp_path / "source")(text="<video>", videos=[np.zeros((2, 32, 32, 3), np.uint8)])


def test_gemma_4_with_sound_and_the_released_configs_spelling(tmp_path):
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    vision = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "default_output_length": 280}
    model = save_folder("gemma4", tmp_path / "source", tiny_vision_model("gemma4", vision=vision, audio_config=audio))
    settings = {
        "image_processor": json.loads((tmp_path / "source" / "preprocessor_config.json").read_text()),
        "feature_extractor": json.loads(transformers.Gemma4AudioFeatureExtractor().to_json_string()),
    }
    (tmp_path / "source" / "processor_config.json").write_text(json.dumps(settings))
    (tmp_path / "source" / "preprocessor_config.json").unlink()
    assert "input_features" in pw.load_processor(tmp_path / "source")(text="<|audio|>", audio=[np.zeros(1600)])
    with pytest.warns(UserWarning, match="audio tower"):
        quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "f32")
    assert error_against(model, "gemma4", tmp_path / "x.gguf") < 1e-4


def test_gemma_4_without_a_tokenizer_or_limits(tmp_path):
    model = tiny_vision_model("gemma4")
    model.model.vision_tower.encoder.layers[0].mlp.up_proj.input_max.fill_(torch.inf)
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="no tokenizer"):
        quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "f32")
    inputs = inputs_of(stock_processor("gemma4"), picture("gemma4"))
    got = last_logits(pw.from_pretrained(tmp_path / "x.gguf", mmproj=True), inputs)
    assert relative_error(got, last_logits(model, inputs)) < 1e-4


@pytest.mark.parametrize(
    ("family", "text", "vision", "named"),
    [
        ("idefics3", {}, {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("idefics3", {}, {"intermediate_size": 32}, "intermediate_size"),
        ("qwen2_5_vl", {}, {"window_size": 64}, "window_size=64"),
        ("qwen2_5_vl", {}, {"fullatt_block_indexes": [0, 2]}, "fullatt_block_indexes"),
        ("qwen3_vl", {}, {"temporal_patch_size": 1}, "cannot state"),
        ("gemma4", {"use_bidirectional_attention": None}, {}, "use_bidirectional_attention=None"),
    ],
)
def test_a_tower_that_llama_cpp_would_compute_differently_is_left_out(family, text, vision, named, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as warned:
        pw.save(tiny_vision_model(family, text=text, vision=vision), tmp_path / "x.gguf")
    assert any("takes only text" in str(each.message) and named in str(each.message) for each in warned)
    assert files_in(tmp_path).keys() == {"x.gguf"}


def test_an_older_tower_is_not_left_to_stand_for_one_that_cannot_be_written(tmp_path):
    shutil.copy(FILES / "mmproj-idefics3.gguf", tmp_path / "mmproj-x.gguf")
    with pytest.raises(pw.PackweightError, match=r"mmproj-x\.gguf would be taken for it"):
        pw.save(tiny_vision_model("idefics3", vision={"hidden_act": "relu"}), tmp_path / "x.gguf")
    assert files_in(tmp_path).keys() == {"mmproj-x.gguf"}


def test_saving_in_place_does_not_lose_a_quantized_audio_tower(tmp_path):
    keys, tensors = read_gguf(FILES / "mmproj-gemma4.gguf")
    sound = {"a.blk.0.attn_q.weight": quantized(np.ones((32, 32), np.float32), "Q8_0")}
    write_gguf(tmp_path / "mmproj-x.gguf", keys, tensors | sound)
    text = shutil.copy(FILES / "gemma4.gguf", tmp_path / "x.gguf")
    model, before = pw.from_pretrained(text, mmproj=True), files_in(tmp_path)
    with pytest.raises(pw.PackweightError, match="audio tower"):
        pw.save(model, text)
    assert files_in(tmp_path) == before
    pw.save(model, text, overwrite=True)


def test_the_command_replaces_a_tower_only_by_force(tmp_path):
    save_folder("idefics3", source := tmp_path / "source")
    (tower := tmp_path / "mmproj-x.gguf").write_bytes(b"mine")
    with pytest.raises(pw.PackweightError, match=r"mmproj-x\.gguf already exists"):
        quantize_checkpoint(source, tmp_path / "x.gguf", "q8_0")
    with pytest.raises(pw.PackweightError, match="an input"):
        quantize_checkpoint(source, tmp_path / "x.gguf", "q8_0", calibration=_as_text(tower), force=True)
    assert files_in(tmp_path).keys() == {"mmproj-x.gguf"}
    quantize_checkpoint(source, tmp_path / "x.gguf", "q8_0", force=True)
    assert {info["format"] for info in pw.read_metadata(tower)["tensors"].values()} == {"f16", "f32"}


def _as_text(path):
    path.write_text("It was the best of times. " * 100)
    return path


def test_a_failure_in_the_tower_changes_neither_file(tmp_path):
    model = save_folder("idefics3", source := tmp_path / "source")
    quantize_checkpoint(source, tmp_path / "x.gguf", "q8_0")
    before = files_in(tmp_path)
    model.model.vision_model.post_layernorm.weight.data[0] = torch.nan
    model.save_pretrained(source)
    with pytest.raises(pw.PackweightError, match="NaN"):
        quantize_checkpoint(source, tmp_path / "x.gguf", "q4_0", force=True)
    assert files_in(tmp_path) == before


def test_saving_does_not_lose_the_unquantized_tower(tmp_path):
    tower = shutil.copy(FILES / "mmproj-gemma3.gguf", tmp_path / "mmproj-x.gguf")
    model, before = pw.from_pretrained(FILES / "gemma3.gguf", mmproj=tower, format="q8_0"), files_in(tmp_path)
    with pytest.raises(pw.PackweightError, match=r"mmproj-x\.gguf holds the unquantized original"):
        pw.save(model, tmp_path / "x.gguf")
    assert files_in(tmp_path) == before
    pw.save(model, tmp_path / "x.gguf", overwrite=True)


def test_a_file_in_the_models_own_names_keeps_them(tmp_path):
    """As packweight 0.1.0 wrote Qwen-VL."""
    expected = torch.load(DATA / "released" / "qwen_vl_logits.pt")
    pw.save(pw.from_pretrained(DATA / "released" / "qwen_vl.gguf"), tmp_path / "x.gguf")
    assert files_in(tmp_path).keys() == {"x.gguf"}
    inputs = inputs_of(stock_processor("qwen3_vl"), picture("qwen3_vl"))
    for path in (DATA / "released" / "qwen_vl.gguf", tmp_path / "x.gguf"):
        assert relative_error(last_logits(pw.from_pretrained(path, mmproj=True), inputs), expected) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_heads_that_are_together_wider_than_the_model(family, tmp_path):
    """As in Qwen3-VL-30B-A3B."""
    model = save_folder(family, tmp_path / "source", tiny_vision_model(family, text={"num_attention_heads": 4}))
    quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "f32")
    keys = pw.read_metadata(tmp_path / "x.gguf")["metadata"]
    assert keys[f"{keys['general.architecture']}.attention.key_length"] == 16
    assert error_against(model, family, tmp_path / "x.gguf") < 1e-4
