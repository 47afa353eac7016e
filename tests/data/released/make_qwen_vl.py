"""Made qwen_vl.gguf, in the model's own names, with packweight 0.1.0. Do not run it again."""

import sys
from pathlib import Path

import torch

import packweight as pw

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))

from tiny_vision import inputs_of, last_logits, picture, stock_processor, tiny_vision_model  # noqa: E402

model = tiny_vision_model("qwen3_vl")
inputs = inputs_of(stock_processor("qwen3_vl"), picture("qwen3_vl"))
torch.save(last_logits(model, inputs), HERE / "qwen_vl_logits.pt")
pw.save(model.bfloat16(), HERE / "qwen_vl.gguf")
