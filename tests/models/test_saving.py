"""Saving costs the user nothing, and a folder holds all of one model."""

import copy
import json
import os
import shutil

import pytest
import torch
import transformers
from folders import edit_json, file_bytes
from tiny_models import character_tokenizer, logits, tiny_model

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

EXTRAS = {
    "preprocessor_config.json": b'{"size": 3}',
    "chat_template.json": b'{"chat_template": "for images"}',
    "modules.json": b"[]",
    "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    "2_Dense/model.safetensors": b"weights",
    "sentence_bert_config.json": b'{"max_seq_length": 7}',
}

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets no tokenizer|token ids)")


def source(folder, template=None, files=None):
    tiny_model("llama").bfloat16().save_pretrained(folder)
    character_tokenizer(chat_template=template).save_pretrained(folder)
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def through_python(source, output):
    pw.save(pw.quantize_model(pw.from_pretrained(source), "nf4"), output)


def through_transformers(source, output):
    pw.save(pw.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source), "nf4"), output)


def through_the_command(source, output):
    quantize_checkpoint(source, output, "nf4", force=True)


def with_a_part_rounded(model):
    pw.quantize_model(model.model, "nf4")
    return pw.dequantize_model(model)


def unchanged_by_refusal(path, message, action):
    before = file_bytes(path)
    with pytest.raises(pw.PackweightError, match=message):
        action()
    return file_bytes(path) == before


@pytest.mark.parametrize("write", [through_python, through_transformers, through_the_command])
def test_a_folder_has_all_files_of_its_model_and_none_of_the_one_before(write, tmp_path):
    first = source(tmp_path / "first", {"default": "first", "tool_use": "tools"}, EXTRAS | {"train.py": b"code"})
    write(first, out := tmp_path / "out")
    companions = file_bytes(first).keys() - {"config.json", "generation_config.json", "model.safetensors", "train.py"}
    assert {name: file_bytes(out)[name] for name in companions} == {n: file_bytes(first)[n] for n in companions}
    assert not (out / "train.py").exists()

    (out / "special_tokens_map.json").write_text('{"eos_token": "x"}')
    (out / "README.md").write_text("mine")
    write(second := source(tmp_path / "second"), out)
    assert file_bytes(out).keys() == file_bytes(second).keys() | {"README.md"}
    assert (pw.load_tokenizer(out).chat_template, pw.load_tokenizer(out).eos_token) == (None, None)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize("from_gguf", [False, True])
def test_the_tokenizer_outlives_its_source(from_gguf, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = source(tmp_path / "source", "the template")
    if from_gguf:
        path = quantize_checkpoint(path, path / "x.gguf", "f32")
    model = pw.from_pretrained(path.relative_to(tmp_path))
    shutil.rmtree(tmp_path / "source")
    pw.save(copy.deepcopy(model), tmp_path / name)
    saved = pw.load_tokenizer(tmp_path / name)
    assert (saved.chat_template, saved.encode("abc")) == ("the template", character_tokenizer().encode("abc"))


def test_a_given_tokenizer_replaces_the_sources_but_not_its_processor(tmp_path):
    model = pw.from_pretrained(source(tmp_path / "source", {"default": "old", "tool_use": "old"}, EXTRAS))
    pw.save(model, tmp_path / "out", tokenizer=character_tokenizer(chat_template="new"))
    assert pw.load_tokenizer(tmp_path / "out").chat_template == "new"
    assert EXTRAS.keys() - file_bytes(tmp_path / "out").keys() == {"chat_template.json"}


@pytest.mark.parametrize("tokenizer_first", [False, True])
def test_saving_again_keeps_the_tokenizer_that_the_user_put_there(tokenizer_first, tmp_path):
    model, out = pw.from_pretrained(source(tmp_path / "source", "old")), tmp_path / "out"
    if not tokenizer_first:
        pw.save(model, out)
    character_tokenizer(chat_template="edited").save_pretrained(out)
    pw.save(model, out)
    pw.save(pw.quantize_model(model, "nf4"), out)
    assert pw.load_tokenizer(out).chat_template == "edited"


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize("load", [pw.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained])
def test_a_resized_model_needs_its_tokenizer(load, name, tmp_path):
    model = load(source(tmp_path / "source"), dtype=torch.bfloat16)
    model.resize_token_embeddings(97, mean_resizing=False)
    assert unchanged_by_refusal(tmp_path, "96 tokens and now has 97", lambda: pw.save(model, tmp_path / name))
    (tokenizer := character_tokenizer()).add_tokens(["<new>"])
    pw.save(model, tmp_path / name, tokenizer=tokenizer)
    assert pw.load_tokenizer(tmp_path / name).encode("<new>") == [96]


@pytest.mark.parametrize(
    "lose",
    [
        lambda path: pw.quantize_model(pw.from_pretrained(path), "q8_0" if path.suffix else "nf4"),
        lambda path: pw.dequantize_model(pw.quantize_model(pw.from_pretrained(path), "nf4")),
        lambda path: {name: tensor.half() for name, tensor in pw.load(path).items()},
        lambda path: pw.quantize_model(pw.from_pretrained(path), "q8_0" if path.suffix else "nf4").state_dict(),
        lambda path: with_a_part_rounded(pw.from_pretrained(path)),
    ],
    ids=["quantized", "dequantized again", "narrowed state", "quantized state", "a part"],
)
@pytest.mark.parametrize("name", ["source", "source.gguf"])
def test_the_unquantized_source_is_replaced_only_when_that_is_asked(name, lose, tmp_path):
    pw.save(tiny_model("llama"), path := tmp_path / name)
    (link := tmp_path / f"link{path.suffix}").symlink_to(path)
    lossy, before = lose(path), file_bytes(path)
    for target in (path, link):
        assert unchanged_by_refusal(path, "unquantized original", lambda target=target: pw.save(lossy, target))
    pw.save(lossy, path, overwrite=True)
    assert file_bytes(path) != before


@pytest.mark.parametrize(("kind", "options"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {})])
def test_a_state_dict_with_other_names_does_not_replace_its_source(kind, options, tmp_path):
    tiny_model(kind, **options).save_pretrained(tmp_path)
    state = pw.quantize_model(pw.from_pretrained(tmp_path), "nf4").state_dict()
    assert unchanged_by_refusal(tmp_path, "unquantized original", lambda: pw.save(state, tmp_path))


@pytest.mark.parametrize("way", ["links", "renamed"])
def test_a_source_is_known_under_another_name(way, tmp_path):
    first, second = source(tmp_path / "first"), tmp_path / "second"
    if way == "links":
        shutil.copytree(first.rename(second), first, copy_function=os.symlink)
    model = pw.quantize_model(pw.from_pretrained(first), "nf4")
    if way == "renamed":
        first.rename(second)
    assert unchanged_by_refusal(second, "unquantized original", lambda: pw.save(model, second))


def test_another_type_of_the_same_size_does_not_replace_the_source(tmp_path):
    tiny_model("llama").half().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert unchanged_by_refusal(tmp_path, "unquantized original", lambda: pw.save(model, tmp_path))


@pytest.mark.parametrize("load", [pw.from_pretrained, lambda path: pw.load_into(tiny_model("llama"), path)])
def test_saving_back_keeps_the_sources_tokenizer_as_it_is_now(load, tmp_path):
    model = load(path := source(tmp_path / "source", "old"))
    for template in ("edited", "again"):
        character_tokenizer(chat_template=template).save_pretrained(path)
        pw.save(model, path)
        assert pw.load_tokenizer(path).chat_template == template


def test_a_resized_model_does_not_take_over_its_sources_tokenizer(tmp_path):
    model = pw.from_pretrained(path := source(tmp_path / "source"), dtype=torch.bfloat16)
    model.resize_token_embeddings(97, mean_resizing=False)
    assert unchanged_by_refusal(path, "96 tokens and now has 97", lambda: pw.save(model, path))


@pytest.mark.parametrize("write", [through_python, through_the_command])
def test_the_file_that_the_config_names_is_read_and_not_named_again(write, tmp_path):
    named = (source(tmp_path / "named") / "model.safetensors").read_bytes()
    (source(path := tmp_path / "source") / "weights.safetensors").write_bytes(named)
    edit_json(path / "config.json", transformers_weights="weights.safetensors")
    expected = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with pw.precision("exact"):
        torch.testing.assert_close(logits(pw.from_pretrained(path)), logits(expected))
    write(path, tmp_path / "out")
    assert b"transformers_weights" not in file_bytes(tmp_path / "out")["config.json"]
    (path / "weights.safetensors").unlink()
    with pytest.raises(pw.PackweightError, match="transformers_weights"):
        pw.from_pretrained(path)


def test_a_config_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    edit_json(source(tmp_path / "config") / "config.json", rms_norm_eps=0.25)
    assert pw.from_pretrained(source(tmp_path / "source"), config="~/config").config.rms_norm_eps == 0.25


def test_a_source_may_be_saved_back_where_nothing_is_lost(tmp_path):
    model = pw.from_pretrained(path := source(tmp_path / "source", "the template"))
    model.model.norm.weight.data *= 2
    pw.save(model, path)
    assert torch.equal(logits(pw.from_pretrained(path)), logits(model))
    assert pw.load_tokenizer(path).chat_template == "the template"
    assert unchanged_by_refusal(path, "unquantized original", lambda: pw.save(pw.quantize_model(model, "nf4"), path))

    pw.save(model, packed := tmp_path / "packed")
    pw.save(pw.from_pretrained(packed), packed)
    assert torch.equal(logits(pw.from_pretrained(packed)), logits(model))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_files_of_a_folder_that_is_no_checkpoint_are_not_replaced(name, tmp_path):
    edit_json(tmp_path / name, database="mine")
    model = tiny_model("llama")
    assert unchanged_by_refusal(tmp_path, f"no checkpoint.*{name}", lambda: pw.save(model, tmp_path))
    pw.save(model, tmp_path, overwrite=True)
    assert "database" not in json.loads((tmp_path / name).read_text())


def test_weights_alone_join_a_models_config_but_no_other(tmp_path):
    model = pw.quantize_model(tiny_model("llama"), "nf4")
    edit_json(tmp_path / "config.json", database="mine")
    assert unchanged_by_refusal(tmp_path, "no checkpoint", lambda: pw.save(model.state_dict(), tmp_path))
    model.config.save_pretrained(tmp_path)
    pw.save(model.state_dict(), tmp_path)
    assert torch.equal(logits(pw.from_pretrained(tmp_path)), logits(model))


def test_a_folder_with_an_adapter_takes_no_model(tmp_path):
    edit_json(tmp_path / "adapter_config.json", r=8)
    assert unchanged_by_refusal(tmp_path, "adapter", lambda: pw.save(tiny_model("llama"), tmp_path, overwrite=True))


def test_save_pretrained_still_writes_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    model = pw.quantize_model(tiny_model("llama"), "nf4")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()
