import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_finetune_trains_an_adapter_on_attention_and_experts(tmp_path):
    text, folder, adapter = tmp_path / "text.txt", tmp_path / "model", tmp_path / "adapter"
    words = ["the", "weights", "stay", "packed"]
    text.write_text(" ".join(words * 5))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny_model("mixtral").save_pretrained(folder)

    main = runpy.run_path(str(EXAMPLES / "finetune.py"))["main"]
    main([str(folder), str(text), str(adapter), "--format", "nf4", "--steps", "2", "--length", "8"])

    trained = [
        name for name, b in load_file(adapter / "adapter_model.safetensors").items() if "lora_B" in name and b.any()
    ]
    assert sum("experts" in name for name in trained) == 2
    assert sum("self_attn" in name for name in trained) == 4


def test_finetune_refuses_text_in_another_encoding(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("Café", encoding="utf-16")
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXAMPLES / "finetune.py"))["main"](["model", str(tmp_path / "text.txt"), "adapter"])
    assert "not UTF-8" in capsys.readouterr().err
