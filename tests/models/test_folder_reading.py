"""Folders as their makers publish them, and what must not be taken for a model."""

import os
import shutil

import pytest
import torch
import transformers
from folders import edit_json, stored_tensors
from model_types import IDS, tiny_model_of
from safetensors.torch import save_file
from support import relative_error
from tiny_models import logits, packed_formats, tiny_model

import packweight as pw

pytestmark = pytest.mark.usefixtures("exact", "no_gradients")


def rewrite(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in stored_tensors(folder).items()})
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def test_the_tensors_of_other_heads_are_left_out(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=96, **sizes)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match=r"does not use.*pooler.*seq_relationship"):
        ours = pw.from_pretrained(tmp_path)
    assert relative_error(logits(ours), logits(transformers.BertForMaskedLM.from_pretrained(tmp_path))) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "built", "claimed", "message"),
    [
        ("llama", {"num_hidden_layers": 2}, {"num_hidden_layers": 1}, r"layers\.1\..*only 1 layers"),
        ("llama", {"mlp_bias": True}, {"mlp_bias": False}, r"_proj\.bias.*change the output"),
        ("qwen3", {"head_dim": 32}, {"model_type": "llama"}, r"k_norm.*every layer has one"),
        ("llama", {}, {"num_hidden_layers": 2}, r"Missing: 'model\.layers\.1"),
    ],
)
def test_leftovers_that_show_a_wrong_config_are_refused(model_type, built, claimed, message, tmp_path):
    tiny_model(model_type, **built).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **claimed)
    with pytest.raises(pw.PackweightError, match=message):
        pw.from_pretrained(tmp_path)


def test_a_scale_that_nothing_applies_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.weight_scale": torch.tensor(2.0)})
    with pytest.raises(pw.PackweightError, match=r"up_proj\.weight_scale"):
        pw.from_pretrained(tmp_path)


@pytest.mark.parametrize(("model_type", "left_out"), [("bart", "final_logits_bias"), ("marian", "embed_positions")])
def test_what_a_class_need_not_store_is_computed(model_type, left_out, tmp_path):
    model, run = tiny_model_of("seq2seq", model_type)
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name: tensor for name, tensor in tensors.items() if left_out not in name})
    assert relative_error(run(pw.from_pretrained(tmp_path))["forward"], run(model)["forward"]) < 1e-5


def test_a_tensor_that_only_training_uses_may_be_absent(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7)).eval()
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name: tensor for name, tensor in tensors.items() if "masked_spec" not in name})
    sound = torch.randn(1, 2000)
    assert relative_error(pw.from_pretrained(tmp_path)(sound).logits, model(sound).logits) < 1e-5


def test_only_sentence_transformers_may_lack_the_head_that_the_config_names(tmp_path):
    model = tiny_model_of("masked", "mpnet")[0].mpnet
    model = type(model)(model.config).eval()
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["MPNetForMaskedLM"])
    with pytest.raises(pw.PackweightError, match="Missing: 'lm_head"):
        pw.from_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text("[]")
    assert relative_error(pw.from_pretrained(tmp_path)(IDS).pooler_output, model(IDS).pooler_output) < 1e-5


def test_a_buffer_that_nothing_sets_is_refused(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", lambda model, module: None)
    with pytest.raises(pw.PackweightError, match=r"inv_freq.*unset"):
        pw.from_pretrained(tmp_path)


def test_a_packed_weight_is_split_by_transformers_rules_and_stays_packed(tmp_path):
    model, _ = tiny_model_of("masked", "nomic_bert")
    model.save_pretrained(tmp_path / "dense")
    state = pw.load(tmp_path / "dense")
    fused = {name: pw.quantize(tensor, "nf4") for name, tensor in state.items() if name.endswith("Wqkv.weight")}
    model.config.save_pretrained(tmp_path / "nf4")
    pw.save(state | fused, tmp_path / "nf4")
    rewrite(tmp_path / "dense", lambda tensors: tensors | {name: each.dequantize() for name, each in fused.items()})
    ours = pw.from_pretrained(tmp_path / "nf4")
    assert len(packed_formats(ours)) == 3 * len(fused) > 0
    assert relative_error(logits(ours), logits(type(model).from_pretrained(tmp_path / "dense"))) < 1e-5


def test_unsloths_name_for_the_router(tmp_path):
    model = tiny_model("gpt_oss")
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {k.replace("router", "router.linear"): v for k, v in tensors.items()})
    assert relative_error(logits(pw.from_pretrained(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen3_5", "idefics3", "mllama"])
def test_the_text_config_of_a_multimodal_folder_gives_its_language_model(model_type, tmp_path):
    model, _ = tiny_model_of("vision", model_type)
    model.save_pretrained(tmp_path)
    ours = pw.from_pretrained(tmp_path, config=model.config.text_config)
    assert type(ours).__name__.endswith("ForCausalLM")
    assert relative_error(ours(IDS, use_cache=False).logits, model(IDS, use_cache=False).logits) < 1e-5


def test_a_given_config_inherits_nothing_from_the_folder(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert relative_error(logits(pw.from_pretrained(tmp_path, config=model.config)), logits(model)) < 1e-5


def test_a_folder_with_an_adapter_is_not_taken_for_its_base_model(tmp_path):
    peft = pytest.importorskip("peft")
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    expected = logits(model)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    for load in (pw.from_pretrained, lambda source: pw.load_into(tiny_model("llama"), source)):
        with pytest.raises(pw.PackweightError, match=r"adapter.*model\.safetensors"):
            load(tmp_path)
        assert relative_error(logits(load(tmp_path / "model.safetensors")), expected) < 1e-5


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model.gguf"])
def test_a_loaded_model_keeps_nothing_of_its_file(name, tmp_path):
    model, file = tiny_model("llama", vocab_size=20_000), tmp_path / name
    model.save_pretrained(tmp_path)
    if name.endswith(".bin"):
        torch.save(model.state_dict(), file)
    if name.endswith(".gguf"):
        pw.save(model, file)
    ours = pw.from_pretrained(file)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert relative_error(logits(ours), logits(model)) < 1e-5


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be replaced")
def test_a_pickle_can_be_saved_back_onto_its_path(tmp_path):
    file, table = tmp_path / "pytorch_model.bin", torch.randn(300, 100)
    torch.save({"embedding": table, "head": table}, file)
    state = pw.load(file)
    shutil.copyfile(os.devnull, file)
    torch.save(state, file)
    again = torch.load(file, weights_only=True)
    assert torch.equal(again["head"], table) and again["head"].data_ptr() == again["embedding"].data_ptr()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_both_loaders_give_each_tensor_the_dtype_that_transformers_does(dtype, tmp_path):
    model = tiny_model("gpt_oss")
    model.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path, dtype=dtype)
    for ours in (pw.from_pretrained(tmp_path, dtype), pw.load_into(model, tmp_path, dtype=dtype)):
        assert {k: v.dtype for k, v in ours.state_dict().items()} == {k: v.dtype for k, v in stock.state_dict().items()}


@pytest.mark.parametrize("name", ["shared", "encoder.embed_tokens", "decoder.embed_tokens"])
def test_t5_with_a_head_of_its_own_holds_its_embedding_once(name, tmp_path):
    model, run = tiny_model_of("seq2seq", "t5")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.config.save_pretrained(tmp_path / "source")
    state = {key.replace("shared", name): value.data for key, value in model.named_parameters()}
    save_file(state, tmp_path / "source/model.safetensors")
    ours = pw.from_pretrained(tmp_path / "source")
    assert ours.shared.weight is ours.encoder.embed_tokens.weight is ours.decoder.embed_tokens.weight
    pw.save(ours, tmp_path / "saved")
    assert [key for key in stored_tensors(tmp_path / "saved") if "embed" in key or "shared" in key] == ["shared.weight"]
    for again in (ours, pw.from_pretrained(tmp_path / "saved"), type(model).from_pretrained(tmp_path / "saved")):
        assert relative_error(run(again)["forward"], run(model)["forward"]) < 1e-5


@pytest.mark.hub
def test_the_published_bert_fills_in_a_word():
    source = "google-bert/bert-base-uncased"
    with pytest.warns(UserWarning, match="pooler"):
        ours = pw.from_pretrained(source)
    inputs = pw.load_tokenizer(source)("Paris is the [MASK] of France.", return_tensors="pt")
    stock = transformers.AutoModelForMaskedLM.from_pretrained(source)
    assert relative_error(ours(**inputs).logits, stock(**inputs).logits) < 1e-5
