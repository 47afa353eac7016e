"""A peft adapter as a LoRA for llama.cpp, and such a file on a model, against peft's own outputs."""

import shutil

import numpy as np
import peft
import pytest
import torch
from gguf_files import DATA, read_gguf, write_gguf
from gguf_settings import IDS, TINY, outputs, random_model
from llama_cpp_server import LlamaCpp
from support import relative_error
from trained_adapters import everywhere, save_trained

import packweight as pw
from packweight.models.adapter_loading import load_adapter
from packweight.quantizer.convert import convert_adapter, quantize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:the GGUF file gets no tokenizer")

THEIRS = DATA / "gguf" / "lora"
QUICK = ("llama", "mixtral", "qwen2_moe", "qwen3_5_text", "gemma3_text", "phi3", "gpt_oss", "gpt2", "llama4_text")
PATTERNS = {"rank_pattern": {"k_proj": 2, "down_proj": 8}, "alpha_pattern": {"q_proj": 20, "down_proj": 3}}
KINDS = {
    "patterns": {"target_modules": "all-linear", **PATTERNS},
    "rslora": {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    "ends": {"target_modules": ["embed_tokens", "lm_head"], "embeddings": True},
    "tokens": {"trainable_token_indices": [5, 17, 9]},
    "tokens of both": {"trainable_token_indices": {"embed_tokens": [5, 17], "lm_head": [9]}},
}


class Files:
    """A model as a folder and as a GGUF file, with an adapter for it."""

    def __init__(self, folder, model, **options):
        self.base, self.gguf, self.adapter, self.lora = (folder / n for n in ("base", "x.gguf", "adapter", "l.gguf"))
        model.save_pretrained(self.base)
        pw.save(model, self.gguf)
        self.trained = save_trained(model, self.adapter, **options)
        self.expected = outputs(self.trained)
        size = min(self.expected.shape[-1], outputs(model).shape[-1])
        assert relative_error(outputs(model)[:, :size], self.expected[:, :size]) > 0.02

    def convert(self, format="f32", base=None):
        return convert_adapter(self.adapter, self.lora, format, base=base or self.base, force=True)


def adapted(base, adapter):
    model = pw.from_pretrained(base)
    load_adapter(model, adapter)
    return model


def tolerance(model):
    """llama.cpp's GELU is a table of float16 values."""
    return 3e-3 if "gelu" in str(model.config) else 1e-4


@pytest.fixture(scope="module")
def llama_cpp():
    pytest.importorskip("llama_cpp")
    with LlamaCpp() as server:
        yield server


def error_in(llama_cpp, path, lora, expected):
    theirs = llama_cpp.outputs(path, IDS[0].tolist(), lora)
    assert theirs is not None, llama_cpp.complaint(path)
    return relative_error(torch.tensor(theirs)[:, : expected.shape[-1]], expected)


@pytest.mark.parametrize("model_type", QUICK)
def test_a_written_lora_reads_back(model_type, tmp_path):
    model = random_model(model_type)
    files = Files(tmp_path, model, **everywhere(model))
    for base in (files.base, files.gguf):
        loaded = adapted(base, files.convert(base=base))
        assert type(loaded) is type(model)
        assert relative_error(outputs(loaded), files.expected) < 1e-4
    merged = quantize_checkpoint(files.gguf, tmp_path / "merged.gguf", "f32", adapter=files.lora)
    assert relative_error(outputs(pw.from_pretrained(merged)), files.expected) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "change", "targets"),
    [
        ("qwen3_next", {}, ["in_proj_qkvz"]),
        ("granitemoeshared", {}, ["input_linear"]),
        ("falcon_h1", {"key_multiplier": 0.4, "ssm_multipliers": [0.3, 2.0, 0.5, 1.5, 0.7]}, ["k_proj", "in_proj"]),
    ],
)
def test_a_lora_follows_a_weight_that_the_file_cuts_or_scales(model_type, change, targets, tmp_path):
    files = Files(tmp_path, random_model(model_type, **change), target_modules=targets)
    lora = files.convert()
    for base in (files.base, files.gguf):
        assert relative_error(outputs(adapted(base, lora)), files.expected) < 1e-4


def test_a_file_with_multipliers_in_its_weights_takes_only_peft_adapters_of_its_own(tmp_path):
    files = Files(tmp_path, random_model("falcon_h1", ssm_in_multiplier=0.8), target_modules=["in_proj"])
    with pytest.raises(pw.PackweightError, match=r"multipliers.*--base"):
        adapted(files.gguf, files.adapter)
    trained = save_trained(pw.from_pretrained(files.gguf), tmp_path / "own", target_modules=["in_proj"])
    assert relative_error(outputs(adapted(files.gguf, tmp_path / "own")), outputs(trained)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_scales_ends_and_token_rows_read_back(kind, tmp_path):
    files = Files(tmp_path, random_model("llama"), **KINDS[kind])
    assert relative_error(outputs(adapted(files.gguf, files.convert())), files.expected) < 1e-4


@pytest.mark.peers
@pytest.mark.parametrize("model_type", TINY)
def test_llama_cpp_applies_the_lora_and_runs_the_merged_file(model_type, llama_cpp, tmp_path):
    model = random_model(model_type, **{"sliding_window": None} if model_type == "mistral" else {})
    files = Files(tmp_path, model, **everywhere(model))
    assert error_in(llama_cpp, files.gguf, files.convert(), files.expected) < tolerance(model)
    merged = quantize_checkpoint(files.base, tmp_path / "merged.gguf", "f32", adapter=files.adapter)
    assert error_in(llama_cpp, merged, None, files.expected) < tolerance(model)


@pytest.mark.peers
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_applies_scales_ends_and_token_rows(kind, llama_cpp, tmp_path):
    files = Files(tmp_path, random_model("llama"), **KINDS[kind])
    assert error_in(llama_cpp, files.gguf, files.convert(), files.expected) < 1e-4


@pytest.mark.peers
@pytest.mark.parametrize(("format", "limit"), [("f16", 2e-3), ("bf16", 1e-2), ("q8_0", 3e-2)])
def test_llama_cpp_applies_each_type(format, limit, llama_cpp, tmp_path):
    model = random_model("llama")
    files = Files(tmp_path, model, r=32, **everywhere(model))
    assert error_in(llama_cpp, files.gguf, files.convert(format), files.expected) < limit


@pytest.mark.peers
def test_a_tied_embedding_is_adapted_where_the_file_has_a_head_of_its_own(llama_cpp, tmp_path):
    files = Files(tmp_path, random_model("olmo2", tie_word_embeddings=True), trainable_token_indices=[5, 17, 9])
    assert error_in(llama_cpp, files.gguf, files.convert(), files.expected) < 1e-4


@pytest.mark.peers
def test_llama_cpp_fails_on_a_lora_of_a_tied_embedding(llama_cpp, tmp_path):
    """Which is why none is written."""
    files = Files(tmp_path, random_model("llama"), target_modules=["embed_tokens"])
    pw.save(random_model("llama", tie_word_embeddings=True), tied := tmp_path / "tied.gguf")
    assert llama_cpp.outputs(tied, IDS[0].tolist()) is not None
    assert llama_cpp.outputs(tied, IDS[0].tolist(), files.convert()) is None


@pytest.mark.parametrize("peer", [False, pytest.param(True, marks=pytest.mark.peers)])
def test_a_base_file_with_fused_projections_gets_a_fused_lora(peer, request, tmp_path):
    files = Files(tmp_path, random_model("llama"), target_modules=["q_proj", "v_proj"], **PATTERNS)
    tensors, fused = pw.load(files.gguf), tmp_path / "fused.gguf"
    for layer in range(2):
        pieces = [tensors.pop(f"blk.{layer}.attn_{each}.weight") for each in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = torch.cat(pieces)
    pw.save(tensors, fused)
    assert {name.split(".")[2] for name in pw.load(files.convert(base=fused))} == {"attn_qkv"}
    assert relative_error(outputs(adapted(files.base, files.lora)), files.expected) < 1e-4
    assert not peer or error_in(request.getfixturevalue("llama_cpp"), fused, files.lora, files.expected) < 1e-4


def test_the_file_is_that_of_the_converter_of_llama_cpp(tmp_path):
    ours = convert_adapter(THEIRS / "adapter", tmp_path / "x.gguf", "f32", base=THEIRS / "base")
    (keys, tensors), (their_keys, their_tensors) = read_gguf(ours), read_gguf(THEIRS / "lora.gguf")
    assert tensors.keys() == their_tensors.keys()
    assert all(np.array_equal(tensors[name], their_tensors[name]) for name in tensors)
    for key in ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha"):
        assert keys[key] == their_keys[key]


def test_a_lora_from_the_converter_of_llama_cpp_gives_the_logits_of_peft(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path)
    expected = outputs(peft.PeftModel.from_pretrained(model, THEIRS / "adapter"))
    assert relative_error(outputs(adapted(tmp_path, THEIRS / "lora.gguf")), expected) < 1e-4
    assert relative_error(outputs(pw.from_pretrained(tmp_path)), expected) > 0.02


def test_types_are_as_asked_where_rows_fill_a_block(tmp_path):
    files = Files(tmp_path, random_model("llama"))
    for format, types in [("f16", {"f16"}), ("bf16", {"bf16"}), ("q8_0", {"q8_0", "f16"})]:
        assert {info["format"] for info in pw.read_metadata(files.convert(format))["tensors"].values()} == types
        assert relative_error(outputs(adapted(files.gguf, files.lora)), files.expected) < 1e-2


def test_only_token_rows_need_the_weights_of_the_base(tmp_path):
    model = random_model("llama")
    files = Files(tmp_path, model, **KINDS["ends"])
    (files.base / "model.safetensors").unlink()
    assert relative_error(outputs(adapted(files.gguf, files.convert())), files.expected) < 1e-4
    shutil.rmtree(files.adapter)
    save_trained(model, files.adapter, **KINDS["tokens"])
    with pytest.raises(pw.PackweightError, match=r"needs the base model's model\.embed_tokens"):
        files.convert()


def test_a_vocabulary_that_lost_its_padding_is_no_obstacle(tmp_path):
    files = Files(tmp_path, random_model("llama"), tokens=61, **KINDS["ends"])
    assert relative_error(outputs(adapted(files.gguf, files.convert()))[:, :61], files.expected) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "change", "options", "cause"),
    [
        ("llama", {}, {"use_dora": True}, "DoRA"),
        ("llama", {}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama", {}, {"tokens": 66, "embeddings": True}, "cannot grow the vocabulary"),
        ("qwen2", {}, {"bias": "all"}, "bias"),
        ("qwen2", {}, {"target_modules": ["q_proj"], "lora_bias": True}, "lora_bias"),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}, "tied"),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}, "tied"),
        ("llama", {"tie_word_embeddings": True}, {"trainable_token_indices": [5]}, "tied"),
        ("gpt2", {}, {"target_modules": ["c_attn", "wpe"]}, "wpe.weight, to which llama.cpp applies no LoRA"),
    ],
)
def test_what_llama_cpp_would_not_apply_is_refused(model_type, change, options, cause, tmp_path):
    model = random_model(model_type, **change)
    model.save_pretrained(tmp_path / "base")
    save_trained(model, tmp_path / "adapter", **options)
    with pytest.raises(pw.PackweightError, match=f"{cause}.*Merge it instead.*--adapter"):
        convert_adapter(tmp_path / "adapter", tmp_path / "x.gguf", base=tmp_path / "base")
    assert {each.name for each in tmp_path.iterdir()} == {"adapter", "base"}


def test_a_row_that_was_set_before_training_is_not_lost(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path / "base")
    model.model.embed_tokens.weight.data[7] = model.model.embed_tokens.weight.data[8]
    save_trained(model, tmp_path / "adapter", embeddings=True)
    with pytest.raises(pw.PackweightError, match="row 7 is not the base's"):
        convert_adapter(tmp_path / "adapter", tmp_path / "x.gguf", base=tmp_path / "base")


_A, _B = "blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "another model"),
        ({"general.type": "model"}, {}, "is no adapter"),
        ({"adapter.type": "control_vector"}, {}, "not a LoRA"),
        ({"adapter.alora.invocation_tokens": [3]}, {}, "not a LoRA"),
        ({"adapter.lora.alpha": "8"}, {}, "damaged"),
        ({}, {_B: None}, "not one of a LoRA's two factors"),
        ({}, {"output_norm.weight": (64,)}, "not one of a LoRA's two factors"),
        ({}, {_B: (64, 3)}, "do not match"),
        ({}, {_B: (32, 4)}, "another model"),
        ({}, {_A.replace("0", "2"): (4, 64), _B.replace("0", "2"): (64, 4)}, "another model"),
    ],
)
def test_a_wrong_file_changes_nothing(keys, tensors, message, tmp_path):
    their_keys, values = read_gguf(THEIRS / "lora.gguf")
    values |= {name: shape and np.ones(shape, np.float32) for name, shape in tensors.items()}
    values = {name: each for name, each in values.items() if each is not None}
    model = random_model("llama")
    before = repr(model)
    with pytest.raises(pw.PackweightError, match=message):
        load_adapter(model, write_gguf(tmp_path / "x.gguf", their_keys | keys, values))
    assert repr(model) == before
