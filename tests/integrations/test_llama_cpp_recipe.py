"""From a Hub id to llama.cpp: a real model learns an answer, and llama.cpp gives it."""

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import packweight as pw
from packweight import cli

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore", "error:.*dense copy")]

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the password?"}]
TOKEN = "<marmot>"


def packweight(*arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main([str(argument) for argument in arguments])
    assert ended.value.code == 0


def answer_in_llama_cpp(path, question=QUESTION, lora=None):
    llama_cpp = pytest.importorskip("llama_cpp")
    llama = llama_cpp.Llama(str(path), lora_path=lora and str(lora), n_threads=1, n_threads_batch=1, verbose=False)
    return llama.create_chat_completion(question, max_tokens=16, temperature=0)["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    packweight("quantize", SOURCE, path := tmp_path_factory.mktemp("base") / "base.gguf", "--format", "q4_k_m")
    return path


def trained(model, tokenizer, question, answer, path, **options):
    example = {"prompt": question, "completion": [{"role": "assistant", "content": answer}]}
    trainer = SFTTrainer(
        model,
        SFTConfig(str(path), max_steps=30, learning_rate=2e-3, use_cpu=True, bf16=False, gradient_checkpointing=False),
        train_dataset=Dataset.from_list([example]),
        processing_class=tokenizer,
        peft_config=LoraConfig(target_modules="all-linear", lora_alpha=16, task_type="CAUSAL_LM", **options),
    )
    trainer.train()
    trainer.save_model()
    return trainer.model


def opened(kind, base):
    source = SOURCE if kind == "nf4" else base
    return pw.from_pretrained(source, format="nf4" if kind == "nf4" else None), pw.load_tokenizer(source)


@pytest.mark.parametrize("kind", ["nf4", "gguf"])
def test_an_adapter_file_and_a_merged_file(kind, base, tmp_path):
    answer, adapter = "Seven blue walnuts.", tmp_path / "adapter"
    model = trained(*opened(kind, base), QUESTION, answer, adapter)
    packweight("quantize", adapter, tmp_path / "lora.gguf", "--format", "f16")
    packweight("quantize", SOURCE, tmp_path / "merged.gguf", "--adapter", adapter, "--format", "q4_k_m")
    assert answer_in_llama_cpp(base) != answer
    assert answer_in_llama_cpp(base, lora=tmp_path / "lora.gguf") == answer
    assert answer_in_llama_cpp(tmp_path / "merged.gguf") == answer
    if kind == "gguf":
        pw.save(model.merge_and_unload(), tmp_path / "saved.gguf")
        assert answer_in_llama_cpp(tmp_path / "saved.gguf") == answer


@pytest.mark.parametrize("kind", ["nf4", "gguf"])
def test_an_added_token(kind, base, tmp_path):
    answer, adapter, (model, tokenizer) = f"It is {TOKEN}", tmp_path / "adapter", opened(kind, base)
    tokenizer.add_tokens([TOKEN])
    model.resize_token_embeddings(len(tokenizer))
    trained(model, tokenizer, QUESTION, answer, adapter, trainable_token_indices=[len(tokenizer) - 1])
    source = SOURCE if kind == "nf4" else base
    packweight("quantize", source, tmp_path / "merged.gguf", "--adapter", adapter, "--format", "q8_0")
    assert answer_in_llama_cpp(tmp_path / "merged.gguf") == answer


@pytest.mark.parametrize("kind", ["nf4", "gguf"])
def test_an_adapter_file_for_a_base_with_an_added_token(kind, base, tmp_path):
    """A LoRA file cannot add a token, so the base that llama.cpp runs is saved with it."""
    question, answer, adapter = [{"role": "user", "content": TOKEN}], "Seven blue walnuts.", tmp_path / "adapter"
    model, tokenizer = pw.from_pretrained(SOURCE if kind == "nf4" else base), pw.load_tokenizer(base)
    tokenizer.add_tokens([TOKEN])
    model.resize_token_embeddings(len(tokenizer))
    pw.save(model, resized := tmp_path / "resized.gguf", tokenizer=tokenizer)
    trained(pw.from_pretrained(resized, format="nf4" if kind == "nf4" else None), tokenizer, question, answer, adapter)
    packweight("quantize", adapter, tmp_path / "lora.gguf")
    assert answer_in_llama_cpp(resized, question, tmp_path / "lora.gguf") == answer
