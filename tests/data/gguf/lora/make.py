"""Makes this folder's files. Run it from tests/ with PYTHONPATH=. and the path of a llama.cpp checkout."""

import subprocess
import sys
from pathlib import Path

from gguf_settings import random_model
from trained_adapters import save_trained

here, model = Path(__file__).parent, random_model("llama")
model.config.architectures = ["LlamaForCausalLM"]
model.config.save_pretrained(here / "base")
targets = ["embed_tokens", "q_proj", "k_proj", "down_proj", "lm_head"]
save_trained(model, here / "adapter", embeddings=False, target_modules=targets)
(here / "adapter" / "README.md").unlink()
options = ["--base", here / "base", "--outtype", "f32", "--outfile", here / "lora.gguf"]
subprocess.run([sys.executable, Path(sys.argv[1], "convert_lora_to_gguf.py"), here / "adapter", *options], check=True)
