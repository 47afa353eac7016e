import json

import gguf
import numpy as np
import pytest
from support import DATA

import packweight as pw

MODELS = DATA / "gguf/models"


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gpt_oss", "gpt2"])
def test_sizes_agree_with_the_gguf_package(run, name):
    stored = gguf.GGUFReader(MODELS / f"{name}.gguf").tensors
    shown = json.loads(run("inspect", MODELS / f"{name}.gguf", "--json").out)
    assert {key: (entry["format"], entry["shape"], entry["bytes"]) for key, entry in shown["tensors"].items()} == {
        t.name: (t.tensor_type.name.lower(), t.shape[::-1].tolist(), t.n_bytes) for t in stored
    }
    linear = [t for t in stored if t.name.startswith("blk.") and t.tensor_type.name != "F32"]
    assert shown["bits_per_weight"] == pytest.approx(
        8 * sum(t.n_bytes for t in linear) / sum(t.n_elements for t in linear)
    )


def test_long_arrays_are_abridged_unless_asked_for(run):
    def tokens(*flags):
        return json.loads(run("inspect", MODELS / "llama.gguf", "--json", *flags).out)["metadata"][
            "tokenizer.ggml.tokens"
        ]

    assert len(tokens("--full")) == 272
    assert tokens() == {"length": 272, "first": tokens("--full")[:6]}
    assert "...] (272 items)" in run("inspect", MODELS / "llama.gguf").out


@pytest.mark.parametrize("path", sorted((DATA / "gguf/files").glob("*.gguf")), ids=lambda path: path.stem)
def test_every_container_variant_prints(run, path):
    names = json.loads(run("inspect", path, "--json", "--full").out)["tensors"]
    first_words = {line.split(" ")[0] for line in run("inspect", path).out.splitlines()}
    assert names
    assert names.keys() <= first_words


def test_names_and_values_are_printed_as_plain_text(run, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "odd.gguf", "llama")
    writer.add_string("key\x1b[2J", "[bold]:smile:\x9b31m\nline\u202e")
    writer.add_float32("undefined", float("nan"))
    writer.add_tensor("name\x1b]0;title\x07[/red]", np.zeros(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    text = run("inspect", tmp_path / "odd.gguf").out
    assert text.replace("\n", "").isprintable()
    assert r"[bold]:smile:\x9b31m\nline\u202e" in text
    assert r"name\x1b]0;title\x07[/red]" in text
    assert json.loads(run("inspect", tmp_path / "odd.gguf", "--json").out)["metadata"]["undefined"] == "nan"


def test_a_folder(run, tiny):
    shown = json.loads(run("inspect", tiny.path, "--json").out)
    assert (shown["weights"], shown["bits_per_weight"]) == (tiny.model.num_parameters(), 32)
    assert shown["metadata"]["model_type"] == "llama"


CHECKPOINTS = [path for path in DATA.glob("*/models/*") if path.is_dir() or path.suffix == ".gguf"]


@pytest.mark.parametrize("path", sorted(CHECKPOINTS), ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_the_verdict_is_what_loading_gives(run, path):
    shown = json.loads(run("inspect", path, "--json").out)
    try:
        model = pw.from_pretrained(path)
    except pw.PackweightError as error:
        assert (shown["loads"], shown["model_problem"]) == (False, str(error))
    else:
        assert (shown["loads"], shown["model"]) == (True, type(model).__name__)
        assert pw.execution_path(model).startswith(shown["execution_path"])


def test_what_is_missing_is_named(run, tmp_path):
    assert "It loads as LlamaForCausalLM. Path on the CPU: fused step." in run("inspect", MODELS / "llama.gguf").out
    state = pw.load(MODELS / "llama.gguf")
    state.gguf_keys["tokenizer.ggml.pre"] = "unheard-of"
    pw.save(state, tmp_path / "tokenizer.gguf")
    assert "unheard-of" in run("inspect", tmp_path / "tokenizer.gguf").out.partition("Its tokenizer does not load")[2]
    del state["blk.0.ffn_up.weight"]
    pw.save(state, tmp_path / "tensor.gguf")
    assert "up_proj" in run("inspect", tmp_path / "tensor.gguf").out.partition("It does not load")[2]
