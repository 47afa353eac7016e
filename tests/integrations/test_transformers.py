"""transformers' own calls on packed models: loading, saving, resizing and training."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support import relative_error
from tiny_models import IDS, character_tokenizer, logits, packed_formats, tiny_model
from trained_adapters import save_trained
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments

import packweight as pw
from packweight import cli

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("ignore", "error:.*dense copy")]

WIDE = {"hidden_size": 256, "intermediate_size": 256}


def source(path, model_type="llama", dtype=torch.float32, **changes):
    tiny_model(model_type, **changes).to(dtype).save_pretrained(path)
    character_tokenizer(pad_token="<unk>").save_pretrained(path)
    return path


def through_transformers(path, format, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(path, quantization_config=pw.PackweightConfig(format, **options))


def python(*lines):
    return subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("model_type", "format", "options", "changes"),
    [
        ("llama", "q4_k_m", {}, {**WIDE, "tie_word_embeddings": True}),
        ("llama", "gguf", {"bits": 5}, WIDE),
        ("llama", "higgs", {"bits": 3.7}, WIDE),
        ("mixtral", "nf4", {}, {}),
        ("gpt2", "q8_0", {}, {}),
        ("gpt_oss", "exl2", {"bits": 4.5}, {}),
    ],
)
def test_every_way_to_quantize_gives_the_same_model(model_type, format, options, changes, tmp_path):
    path = source(tmp_path, model_type, **changes)
    expected = pw.quantize_model(pw.from_pretrained(path), format, calibration="none", **options)
    for model in (through_transformers(path, format, **options), pw.from_pretrained(path, format=format, **options)):
        assert packed_formats(model) == packed_formats(expected)
        assert torch.equal(logits(model), logits(expected))
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings
        with pw.precision("fast"):
            assert pw.execution_path(model) == pw.execution_path(expected)


def test_the_config_takes_options_and_checks_them_at_once(tmp_path):
    model = through_transformers(source(tmp_path), "nf4", skip="mlp", blocksize=128)
    assert {name.split(".")[3] for name in packed_formats(model)} == {"self_attn"}
    assert model.model.layers[0].self_attn.q_proj.weight.parts[0].layout.scale_step == 64  # a row is shorter
    config = model.config.quantization_config
    assert pw.PackweightConfig.from_dict(json.loads(config.to_json_string())) == config
    for wrong, message in [({"format": "q4"}, "unknown format"), ({"format": "nf4", "p": 2}, "no option 'p'")]:
        with pytest.raises(pw.PackweightError, match=message):
            pw.PackweightConfig(**wrong)
    with pytest.raises(pw.PackweightError, match="name a format"):
        through_transformers(tmp_path, None)


def mixed(model):
    pw.quantize_model(model.model.layers[0].mlp, "q4_0")
    return pw.quantize_model(model, "nf4", skip="mlp")


def in_float16(model):
    """As it loads: `half` would round the rotary frequencies too."""
    for weight in model.parameters():
        weight.data = weight.data.half()
    return model


PACKINGS = {
    "q4_k_m": ("llama", "packweight", lambda model: pw.quantize_model(model, "q4_k_m")),
    "two families": ("llama", "packweight", mixed),
    "transposed": ("gpt2", "packweight", lambda model: pw.quantize_model(model, "q8_0")),
    "transposed experts": ("gpt_oss", "packweight", lambda model: pw.quantize_model(model, "mxfp4")),
    "nf4 experts": ("qwen3_moe", "packweight", lambda model: pw.quantize_model(model, "nf4")),
    "higgs mix": ("llama", "packweight", lambda model: pw.quantize_model(model, "higgs", bits=3.7, calibration="none")),
    "int8": ("llama", "chatglm", lambda model: pw.quantize_model(model, "int8")),
    "exl2": ("llama", "exl2", lambda model: pw.quantize_model(in_float16(model), "exl2")),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("saved"), {}
    for name, (model_type, _, pack) in PACKINGS.items():
        models[name] = pack(tiny_model(model_type, **WIDE if model_type == "llama" else {}))
        models[name].save_pretrained(folder / name)
    return folder, models


@pytest.mark.parametrize("name", PACKINGS)
def test_what_only_we_read_opens_packed(name, saved):
    path, model = saved[0] / name, saved[1][name]
    assert json.loads((path / "config.json").read_text())["quantization_config"]["quant_method"] == PACKINGS[name][1]
    opened, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    for each in (opened, pw.from_pretrained(path, model.dtype)):
        assert packed_formats(each) == packed_formats(model)
        assert torch.equal(logits(each), logits(model))
    if name != "exl2":  # whose names are its own
        empty = pw.dequantize_model(copy.deepcopy(model))
        assert name == "nf4 experts" or torch.equal(logits(pw.load_into(empty, path)), logits(model))


def test_exllamas_own_file_names_are_found(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("packweight.checkpoints.folder.writing.SHARD_BYTES", 100_000)
    pw.save(saved[1]["exl2"], tmp_path)
    (tmp_path / "output.safetensors.index.json").unlink()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(saved[1]["exl2"]))


def test_without_the_import_each_such_folder_is_refused_and_the_import_may_come_last(saved):
    result = python(
        "import pathlib, transformers",
        f"folders = sorted(pathlib.Path({str(saved[0])!r}).iterdir())",
        "for folder in folders:",
        "    try: transformers.AutoModelForCausalLM.from_pretrained(folder)",
        "    except ValueError as error: print(error)",
        "import packweight",
        "print(transformers.AutoModelForCausalLM.from_pretrained(folders[0]).is_quantized)",
    )
    assert result.stdout.count("`import packweight` first") == len(PACKINGS), result.stderr
    assert result.stdout.endswith("True\n")


def test_the_import_may_come_first_and_imports_nothing(saved):
    result = python(
        "import sys, packweight",
        "assert not {'torch', 'transformers', 'diffusers'} & sys.modules.keys()",
        "import transformers",
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(saved[0] / 'q4_k_m')!r})",
        "sys.modules['bitsandbytes'] = None",
        "print(model.is_loaded_in_4bit, model.num_parameters())",
    )
    assert result.stdout == f"True {sum(each.numel() for each in saved[1]['q4_k_m'].parameters())}\n", result.stderr
    assert "Traceback" not in result.stderr  # nor while Python exits


@pytest.mark.usefixtures("bitsandbytes_as_reference")
def test_nf4_is_saved_for_bitsandbytes(tmp_path):
    model = through_transformers(source(tmp_path / "dense"), "nf4")
    model.save_pretrained(tmp_path / "nf4")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "nf4", device_map="cpu")
    assert type(theirs.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    assert relative_error(logits(theirs), logits(model)) < 1e-4


def test_saving_takes_transformers_options_and_leaves_other_files(tmp_path, monkeypatch):
    model, out = pw.from_pretrained(source(tmp_path / "dense"), format="q4_0"), tmp_path / "out"
    model.save_pretrained(out, is_main_process=False)
    assert not out.exists()
    character_tokenizer().save_pretrained(out)
    state = model.state_dict() | {"model.norm.weight": torch.zeros(64)}
    model.save_pretrained(out, state_dict=state, max_shard_size="8KB", safe_serialization=True)
    assert len(list(out.glob("*.safetensors"))) > 2
    assert not logits(AutoModelForCausalLM.from_pretrained(out)).any()
    model.save_pretrained(str(out))
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]
    pipeline = transformers.pipeline("text-generation", str(out))
    assert packed_formats(pipeline.model) == packed_formats(model)
    pipeline.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(pw.from_pretrained(tmp_path / "again")), logits(model))

    for wrong, message in [({"variant": "q"}, "variant="), ({"max_shard_size": "big"}, "max_shard_size")]:
        with pytest.raises(pw.PackweightError, match=message):
            model.save_pretrained(out, **wrong)
    with pytest.raises(pw.PackweightError, match="unquantized original"):
        model.save_pretrained(tmp_path / "dense")


def test_pushing_uploads_a_folder_that_opens(tmp_path, monkeypatch):
    model, uploaded = pw.quantize_model(tiny_model("llama"), "q4_0"), []

    def upload(self, folder, repo_id, *arguments, **options):
        uploaded.append((repo_id, logits(AutoModelForCausalLM.from_pretrained(folder))))

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, name, **__: type("Url", (), {"repo_id": name}))
    monkeypatch.setattr("huggingface_hub.ModelCard.load", lambda *_, **__: __import__("huggingface_hub").ModelCard(""))
    monkeypatch.setattr(transformers.PreTrainedModel, "_upload_modified_files", upload)
    model.push_to_hub("owner/one")
    model.save_pretrained(tmp_path / "two", push_to_hub=True)
    assert [name for name, _ in uploaded] == ["owner/one", "two"]
    assert all(torch.equal(each, logits(model)) for _, each in uploaded)


def test_a_class_of_ones_own_is_saved_and_opened(tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.extra = torch.nn.Linear(64, 32)

    model = pw.quantize_model(Mine(tiny_model("llama").config).eval(), "nf4")
    model.save_pretrained(tmp_path)
    opened = Mine.from_pretrained(tmp_path)
    assert packed_formats(opened) == packed_formats(model) and "extra.weight" in packed_formats(model)
    assert torch.equal(logits(opened), logits(model))


def test_the_flags_follow_the_weights(tmp_path):
    model = through_transformers(source(tmp_path / "dense"), "q8_0")
    assert (model.is_quantized, model.is_loaded_in_8bit, model.quantization_method) == (True, True, "packweight")
    cast = copy.deepcopy(model)
    assert cast.half().dtype == torch.float16 and cast.float().dtype == torch.float32
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(copy.deepcopy(model)))
    assert pw.quantize_model(model, "q4_0").is_loaded_in_4bit and not hasattr(model, "is_loaded_in_8bit")
    expected, model = logits(model), model.dequantize()
    assert not packed_formats(model) and not getattr(model, "is_quantized", False)
    model.save_pretrained(tmp_path / "decoded")
    assert "quantization_config" not in (tmp_path / "decoded/config.json").read_text()
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "decoded")), expected) < 1e-5


def trainer(model, path, **settings):
    arguments = TrainingArguments(path, max_steps=2, learning_rate=1e-2, use_cpu=True, disable_tqdm=True, **settings)
    return Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])


@pytest.mark.parametrize("format", [None, "nf4"])
def test_trainer_refuses_a_model_without_an_adapter(format, tmp_path):
    model = pw.from_pretrained(source(tmp_path, dtype=torch.bfloat16), format=format)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        trainer(model, tmp_path)


@pytest.mark.parametrize("way", ["dequantize_model", "requires_grad_", "each parameter"])
def test_a_sixteen_bit_source_fails_to_train_or_trains_whole(way, tmp_path):
    model = pw.from_pretrained(source(tmp_path / "dense", dtype=torch.bfloat16, tie_word_embeddings=True))
    with pytest.raises(RuntimeError, match="does not require grad"):
        model(input_ids=IDS, labels=IDS).loss.backward()
    before = logits(model)
    if way == "each parameter":
        for weight in model.parameters():
            weight.requires_grad = True
    else:
        pw.dequantize_model(model) if way == "dequantize_model" else model.requires_grad_()
    assert relative_error(logits(model), before) < 1e-5
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    if way != "each parameter":
        trainer(model, tmp_path / "run", save_steps=2).train()
        assert torch.equal(
            logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoint-2")), logits(model.eval())
        )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("format", [None, "nf4", "q4_0"])
def test_resizing_keeps_the_old_rows_and_trains_the_new(format, tied, tmp_path):
    path = source(tmp_path / "dense", dtype=torch.bfloat16, tie_word_embeddings=tied)
    model = pw.from_pretrained(path, format=format)
    before, formats = logits(model), packed_formats(model)
    model.resize_token_embeddings(96)
    assert packed_formats(model) == formats
    assert len(model.resize_token_embeddings(97, pad_to_multiple_of=4).weight) == model.config.vocab_size == 100
    assert relative_error(logits(model)[..., :96], before) < 1e-5
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    ids = torch.tensor([[5, 96, 7]])
    model(input_ids=ids, labels=ids).loss.backward()
    assert model.lm_head.weight.grad[96].any() and model.model.embed_tokens.weight.grad[96].any()


def test_an_added_token_goes_with_the_adapter_and_into_a_gguf(tmp_path):
    base = tmp_path / "base.gguf"
    pw.save(pw.from_pretrained(source(tmp_path / "dense"), format="q4_0"), base)
    model, tokenizer = pw.from_pretrained(base), pw.load_tokenizer(base)
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], trainable_token_indices=[96, 5]))
    trainer(model, tmp_path / "run").train()
    model.eval().save_pretrained(tmp_path / "adapter")
    assert relative_error(logits(pw.from_pretrained(base, adapter=tmp_path / "adapter")), logits(model)) < 1e-5
    expected = logits(model)
    pw.save(model.merge_and_unload(), tmp_path / "merged.gguf", tokenizer=tokenizer)
    assert pw.load_tokenizer(tmp_path / "merged.gguf").encode("<new>") == [96]
    assert relative_error(logits(pw.from_pretrained(tmp_path / "merged.gguf")), expected) < 1e-2


@pytest.mark.parametrize("way", ["config", "folder", "gguf"])
def test_a_new_head_on_a_packed_base(way, tmp_path):
    base = pw.from_pretrained(source(tmp_path / "dense", tie_word_embeddings=True), format="q4_0")
    if way == "config":
        config = pw.PackweightConfig("q4_0")
        model = AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "dense", quantization_config=config, num_labels=3
        )
    elif way == "folder":
        base.save_pretrained(tmp_path / "packed")
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "packed", num_labels=3)
    else:
        pw.save(base, tmp_path / "base.gguf")
        model = pw.from_pretrained(
            tmp_path / "base.gguf", architectures=["LlamaForSequenceClassification"], num_labels=3
        )
    assert packed_formats(model.model).keys() == packed_formats(base.model).keys()
    assert way == "config" or torch.equal(model.model(IDS)[0], base.model(IDS)[0])
    assert model.score.weight.shape == (3, 64) and model.score.weight.requires_grad and model.score.weight.std() > 0
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"]))
    model(input_ids=IDS, labels=torch.tensor([0, 2])).loss.backward()
    assert model.score.weight.grad.any()
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "classifier")
    assert torch.equal(
        logits(AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier")), logits(merged)
    )


def test_an_adapter_finds_its_packed_base(saved, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(saved[0] / "q4_k_m")
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    model = get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "peft")
    for kind in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        opened = kind.from_pretrained(tmp_path / "peft")
        assert len(packed_formats(opened)) == len(packed_formats(model))
        assert torch.equal(logits(opened), logits(model))
    opened.save_pretrained(tmp_path / "transformers")
    assert all("lora_" in name for name in load_file(tmp_path / "transformers/adapter_model.safetensors"))
    base = pw.from_pretrained(saved[0] / "q4_k_m")
    assert torch.equal(logits(PeftModel.from_pretrained(base, tmp_path / "transformers")), logits(model))


def test_device_maps_count_packed_bytes_and_refuse_the_disk(saved):
    path, model = saved[0] / "q4_k_m", saved[1]["q4_k_m"]
    room = {"cpu": int(2.2 * model.get_memory_footprint())}  # a third of the dense size
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(path, device_map="auto", max_memory=room)), logits(model)
    )
    with pytest.raises(pw.PackweightError, match="disk"):
        AutoModelForCausalLM.from_pretrained(path, device_map="auto", max_memory={"cpu": 1000})


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_model_with_a_loaded_adapter_is_not_saved_as_a_plain_one(format, tmp_path):
    save_trained(tiny_model("llama"), tmp_path / "adapter")
    model = pw.from_pretrained(source(tmp_path / "source"), format=format, adapter=tmp_path / "adapter")
    with pytest.raises(pw.PackweightError, match="--adapter"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("save", [pw.save, lambda model, path: model.save_pretrained(path)])
def test_decoded_weights_do_not_replace_their_originals(ours, save, tmp_path):
    path = source(tmp_path / "source")
    before = (path / "model.safetensors").read_bytes()
    model = pw.from_pretrained(path, format="nf4") if ours else through_transformers(path, "nf4", skip=None)
    with pytest.raises(pw.PackweightError, match="unquantized original"):
        save(pw.dequantize_model(model) if ours else model.dequantize(), path)
    assert (path / "model.safetensors").read_bytes() == before


def test_a_resized_sixteen_bit_source_trains_whole(tmp_path):
    model = pw.from_pretrained(source(tmp_path, dtype=torch.bfloat16))
    model.resize_token_embeddings(100)
    assert all(weight.requires_grad for weight in model.parameters()) and not packed_formats(model)


@pytest.mark.parametrize("format", ["int8", "q8_0", "exl2"])
def test_saving_the_config_again_keeps_the_folder_whole(format, tmp_path):
    model = pw.from_pretrained(source(tmp_path / "source"), format=format)
    model.save_pretrained(tmp_path / "packed")
    model.config.save_pretrained(tmp_path / "packed")
    for opened in (pw.from_pretrained(tmp_path / "packed"), AutoModelForCausalLM.from_pretrained(tmp_path / "packed")):
        assert relative_error(logits(opened), logits(model)) < 1e-3
    if format == "q8_0":
        pw.save(model, tmp_path / "packed.gguf")
    pw.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert not packed_formats(AutoModelForCausalLM.from_pretrained(tmp_path / "dense"))


def test_an_adapter_keeps_new_rows_that_were_quantized(tmp_path):
    model = pw.from_pretrained(path := source(tmp_path / "source"))
    model.resize_token_embeddings(100)
    model = get_peft_model(pw.quantize_model(model, "q4_0"), LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    opened = pw.from_pretrained(path, format="q4_0", adapter=tmp_path / "adapter")
    assert relative_error(logits(opened), logits(model)) < 1e-5


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="it cannot report the size, so we refuse")
def test_a_head_of_another_size(tmp_path):
    classifier = AutoModelForSequenceClassification.from_pretrained(source(tmp_path / "source"), num_labels=3)
    classifier.save_pretrained(tmp_path / "three")
    options = {"num_labels": 5, "quantization_config": pw.PackweightConfig("q4_0")}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "three", **options)
    model = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "three", ignore_mismatched_sizes=True, **options
    )
    assert model(IDS[:1]).logits.shape == (1, 5) and 0 < model.score.weight.abs().max() < 10


def test_an_adapter_for_a_resized_bart(tmp_path):
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 32))}
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=96, d_model=32, **sizes))
    bart.save_pretrained(tmp_path / "source")
    trained = save_trained(bart, adapter := tmp_path / "adapter", 100, True, target_modules=["q_proj"])
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            ["quantize", *map(str, (tmp_path / "source", tmp_path / "m.gguf", "--adapter", adapter)), "--format", "f32"]
        )
    for model in (pw.from_pretrained(tmp_path / "source", adapter=adapter), pw.from_pretrained(tmp_path / "m.gguf")):
        assert relative_error(logits(model), logits(trained)) < 1e-4
