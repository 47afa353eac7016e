"""Wrote bert.gguf and t5.gguf under packweight 0.1.0, which kept these models' own names. They are never made again."""

from pathlib import Path

import torch
import transformers

import packweight as pw

HERE = Path(__file__).parent
torch.manual_seed(0)

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
bert = transformers.BertModel(transformers.BertConfig(vocab_size=16, max_position_embeddings=16, **sizes)).eval()
config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
t5, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.arange(8)[None]
pw.save(bert, HERE / "bert.gguf")
pw.save(t5, HERE / "t5.gguf")
with torch.no_grad():
    torch.save({"bert": bert(ids).pooler_output, "t5": t5(ids, decoder_input_ids=ids).logits}, HERE / "encoders.pt")
