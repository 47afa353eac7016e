"""Wrote own_layout/, in version 1 of that layout. It is never made again: a later version adds its own."""

from pathlib import Path

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import packweight as pw

HERE = Path(__file__).parent
torch.manual_seed(0)

sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 2}
config = MixtralConfig(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.1, **sizes)
model = MixtralForCausalLM(config).eval()
attention = model.model.layers[0].self_attn
for name, format in {"q_proj": "nf4", "k_proj": "higgs4", "v_proj": "exl2", "o_proj": "int4"}.items():
    pw.quantize_model(getattr(attention, name), format)
pw.quantize_model(model, "q4_0", skip="self_attn").save_pretrained(HERE / "own_layout")
with pw.precision("exact"), torch.no_grad():
    torch.save(model(torch.arange(3, 11)[None]).logits, HERE / "own_layout_logits.pt")
