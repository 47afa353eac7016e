import fnmatch
import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
from trained_adapters import save_trained
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import packweight as pw

ASK = ["-p", "Hi", "--raw", "-n", 12]


def save_adapter(model, folder, config=None):
    torch.manual_seed(0)
    config = config or peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(tiny, tmp_path):
    return save_adapter(LlamaForCausalLM.from_pretrained(tiny.path), tmp_path / "adapter")


def answer(tiny, model):
    ids = torch.tensor([tiny.tokenizer.encode("Hi")])
    return tiny.tokenizer.decode(model.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, 2:]) + "\n"


def test_the_answer_is_that_of_peft(run, tiny, adapter):
    expected = answer(tiny, peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(tiny.path), adapter))
    assert expected != answer(tiny, tiny.model)
    assert run("generate", tiny.path, *ASK, "--exact", "--adapter", adapter).out == expected


def test_it_runs_on_the_fused_step(run, tiny, adapter):
    model = peft.PeftModel.from_pretrained(pw.quantize_model(pw.from_pretrained(tiny.path), "q8_0"), adapter)
    result = run("generate", tiny.path, *ASK, "--format", "q8_0", "--adapter", adapter)
    assert result.out == answer(tiny, model)
    assert "fused step" in result.err


def test_a_folder_without_an_adapter_is_refused(refusal, tiny):
    assert "is no adapter" in refusal("generate", tiny.path, *ASK, "--adapter", tiny.path)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 64}])
def test_an_adapter_of_another_model_is_refused(refusal, tiny, tmp_path, change):
    other = LlamaForCausalLM(LlamaConfig.from_pretrained(tiny.path, **change))
    config = peft.LoraConfig(target_modules=["up_proj"])
    assert "adapter" in refusal("generate", tiny.path, *ASK, "--adapter", save_adapter(other, tmp_path, config))


@pytest.mark.parametrize("content", [None, b"", b"not safetensors"])
def test_missing_or_damaged_weights_are_refused(refusal, tiny, adapter, content):
    file = adapter / "adapter_model.safetensors"
    file.unlink() if content is None else file.write_bytes(content)
    assert str(adapter) in refusal("generate", tiny.path, *ASK, "--adapter", adapter)


def test_prompt_tuning_is_refused(refusal, tiny, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapter = save_adapter(LlamaForCausalLM.from_pretrained(tiny.path), tmp_path, config)
    assert "not a LoRA" in refusal("generate", tiny.path, *ASK, "--adapter", adapter)


@pytest.mark.usefixtures("small_benchmarks")
def test_bench_takes_an_adapter_and_samples(run, tiny, adapter):
    short = ["--prompt-tokens", 8, "--new-tokens", 2, "--rounds", 1, "--alone", "--format", "q8_0", "--json"]
    result = json.loads(run("bench", tiny.path, *short, "--adapter", adapter, "--temperature", 0.7, "--top-k", 5).out)
    assert result["path"].startswith("fused step")
    assert result["sampling"].items() >= {"do_sample": True, "temperature": 0.7, "top_k": 5}.items()


@pytest.fixture
def expected(tiny, adapter):
    return answer(tiny, peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(tiny.path), adapter))


@pytest.mark.parametrize("file", ["", "adapter_model.safetensors"])
def test_an_adapter_becomes_a_lora_that_generate_takes(run, tiny, adapter, expected, tmp_path, file):
    assert run("quantize", adapter / file, tmp_path / "x.gguf", "--format", "f32").status == 0
    assert pw.read_metadata(tmp_path / "x.gguf")["metadata"]["adapter.type"] == "lora"
    for source in (tmp_path / "x.gguf", adapter / file):
        assert run("generate", tiny.path, *ASK, "--exact", "--adapter", source).out == expected


def test_a_lora_is_f16_by_default_and_a_model_needs_a_format(run, tiny, adapter, tmp_path):
    assert "f16" in run("quantize", adapter, tmp_path / "x.gguf").out
    result = run("quantize", tiny.path, tmp_path / "y.gguf")
    assert result.status == 2
    assert "--format" in result.err


@pytest.mark.parametrize("output", ["x.gguf", "folder"])
def test_a_merged_model_answers_as_the_adapted_one(run, tiny, adapter, expected, tmp_path, output):
    assert run("quantize", tiny.path, tmp_path / output, "--format", "f32", "--adapter", adapter).status == 0
    assert run("generate", tmp_path / output, *ASK, "--exact").out == expected


def test_hub_ids_serve_as_adapter_and_as_its_base(run, tiny, adapter, expected, tmp_path, monkeypatch):
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "owner/base"}))
    repositories, cache = {"owner/base": tiny.path, "owner/lora": adapter}, tmp_path / "cache"

    def list_repo_files(repo, **options):
        return [file.name for file in repositories[repo].iterdir()]

    def snapshot_download(repo, allow_patterns, **options):
        (cache / repo).mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for name in fnmatch.filter(list_repo_files(repo), pattern):
                shutil.copy(repositories[repo] / name, cache / repo)
        return cache / repo

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert run("quantize", "owner/lora", adapter / "lora.gguf", "--format", "f32").status == 0
    assert (cache / "owner/base/config.json").exists()
    assert not (cache / "owner/base/model.safetensors").exists()
    for source in ("owner/lora", "owner/lora:lora.gguf"):
        assert run("generate", tiny.path, *ASK, "--exact", "--adapter", source).out == expected


def test_a_base_that_is_not_found_is_asked_for(run, refusal, tiny, tmp_path):
    shutil.copytree(tiny.path, tmp_path / "gone")
    adapter = save_adapter(LlamaForCausalLM.from_pretrained(tmp_path / "gone"), tmp_path / "adapter")
    shutil.rmtree(tmp_path / "gone")
    assert "--base" in refusal("quantize", adapter, tmp_path / "x.gguf")
    assert run("quantize", adapter, tmp_path / "x.gguf", "--base", tiny.path).status == 0


def test_options_for_the_other_kind_of_source_are_refused(refusal, tiny, adapter, tmp_path):
    output, file = tmp_path / "x.gguf", adapter / "adapter_model.safetensors"
    assert "--adapter" in refusal("quantize", adapter, output, "--format", "q4_k_m")
    assert "--adapter" in refusal("quantize", file, output, "--format", "q4_k_m")
    assert "--adapter" in refusal("quantize", adapter, tmp_path / "folder", "--format", "f16")
    assert "takes no" in refusal("quantize", adapter, output, "--calibration", "self")
    assert "--base is for" in refusal("quantize", tiny.path, output, "--format", "f16", "--base", tiny.path)


def test_the_output_may_not_replace_the_adapter_or_its_base(run, refusal, tiny, adapter, tmp_path):
    lora, base = tmp_path / "lora.gguf", tmp_path / "base.gguf"
    run("quantize", adapter, lora)
    run("quantize", tiny.path, base, "--format", "f32")
    assert "already exists" in refusal("quantize", adapter, lora)
    assert "an input" in refusal("quantize", adapter, base, "--base", base, "--force")
    for output, format, cause in [(lora, "q8_0", "an input"), (adapter, "nf4", "holds an adapter")]:
        assert cause in refusal("quantize", tiny.path, output, "--format", format, "--adapter", output, "--force")


def test_the_tokenizer_template_and_end_token_are_those_of_the_adapter(run, tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.path)
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "<turn>{{ messages[0].content }}"
    trained = save_trained(tiny.model, tmp_path, tokens=97, embeddings=True, trainable_token_indices=[96])
    ids = torch.tensor([tokenizer.encode("<turn>Hi")])
    new = trained.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new[4])
    tokenizer.save_pretrained(tmp_path)
    reply = tokenizer.decode(new[: new.index(new[4])]) + "\n"
    options = ["--exact", "--adapter", tmp_path]
    for result in (run("generate", tiny.path, "-p", "Hi", *options), run("chat", tiny.path, *options, stdin=b"Hi\n")):
        assert result.out == reply
        assert "prompt: 3 tokens" in result.err


def test_a_template_alone_goes_on_the_tokenizer_of_the_base(run, tiny, adapter, expected):
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert run("generate", tiny.path, "-p", "Hi", "-n", 12, "--exact", "--adapter", adapter).out == expected
