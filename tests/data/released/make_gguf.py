"""Wrote yarn.gguf under packweight 0.1.0, which put attention_factor in yarn_attn_factor. It is never made again."""

from pathlib import Path

import torch
import transformers

import packweight as pw

HERE = Path(__file__).parent
torch.manual_seed(0)

rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "attention_factor": 1.7}
config = transformers.LlamaConfig(
    vocab_size=16,
    hidden_size=16,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=64,
    initializer_range=0.3,
    rope_parameters=rope | {"beta_fast": 0.5, "beta_slow": 0.01},
)
model = transformers.LlamaForCausalLM(config).eval()
pw.save(model, HERE / "yarn.gguf")
torch.save(model(torch.arange(16)[None]).logits.detach(), HERE / "yarn_logits.pt")
