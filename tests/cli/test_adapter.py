import json

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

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
