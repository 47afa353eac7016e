"""TRL's trainers on packed models."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny_models import IDS, character_tokenizer, dense_twin, packed_formats, tiny_model
from trl import SFTConfig, SFTTrainer

import packweight as pw
from packweight.tensor import packed

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("ignore", "error:.*dense copy")]


def sft(model, path, adapter=True, rows=None, **settings):
    settings = {"max_steps": 2, "learning_rate": 1e-2, "logging_steps": 1, "bf16": False} | settings
    lora = LoraConfig(target_modules="all-linear", trainable_token_indices=rows, task_type="CAUSAL_LM")
    return SFTTrainer(
        model,
        SFTConfig(str(path), use_cpu=True, disable_tqdm=True, **settings),
        train_dataset=Dataset.from_dict({"input_ids": IDS.tolist()}),
        processing_class=character_tokenizer(pad_token="<unk>"),
        peft_config=lora if adapter else None,
    )


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("tied", [False, True])
def test_the_default_loss_never_decodes_the_head(tied, tmp_path, monkeypatch):
    model = pw.quantize_model(tiny_model("llama", tie_word_embeddings=tied), "q4_0")
    assert isinstance(model.lm_head.weight, pw.PackedTensor)
    torch.manual_seed(0)
    expected = losses(sft(dense_twin(model), tmp_path))
    torch.manual_seed(0)
    trainer = sft(model, tmp_path)
    monkeypatch.delattr(packed.PackedTensor, "dequantize")
    assert losses(trainer) == pytest.approx(expected, rel=5e-3)  # for a quantized model, TRL has the LoRA in bfloat16
    assert len(expected) == 2


def test_a_model_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(ValueError, match="attach trainable adapters"):
        sft(pw.quantize_model(tiny_model("llama"), "nf4"), tmp_path, adapter=False)


def test_a_model_is_quantized_from_its_name(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "dense")
    options = {"quantization_config": pw.PackweightConfig("q8_0")}
    trainer = sft(str(tmp_path / "dense"), tmp_path / "run", model_init_kwargs=options, save_steps=2)
    first, second = losses(trainer)
    assert second < first and {*packed_formats(trainer.model).values()} == {"q8_0"}
    assert (tmp_path / "run/checkpoint-2/adapter_model.safetensors").exists()


@pytest.mark.parametrize("tied", [False, True])
def test_the_rows_of_an_added_token_train(tied, tmp_path):
    model = pw.quantize_model(tiny_model("llama", tie_word_embeddings=tied), "q4_0")
    model.resize_token_embeddings(97)
    before = model.lm_head.weight.clone()
    losses(trainer := sft(model, tmp_path, rows=[96] if tied else {"embed_tokens": [96], "lm_head": [96]}))
    changed = (trainer.model.merge_and_unload().lm_head.weight - before).abs().amax(1) > 1e-4
    assert changed.nonzero().tolist() == [[96]]
