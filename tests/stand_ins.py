"""Tiny random models under the names that the manual's examples use. A local folder is found before a Hub id."""

import shutil

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from tiny_diffusion import flux_transformer
from tiny_embedders import embedder_folder
from tiny_models import tiny_model
from tiny_vision import picture, save_folder
from tokenizers import ByteLevelBPETokenizer
from trained_adapters import save_trained

from packweight.quantizer.convert import quantize_checkpoint

TEXT = "It was the best of times, it was the worst of times; it was the age of wisdom.\n" * 40
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_VOCABULARY = 288


def write_stand_ins(folder):
    torch.manual_seed(0)
    for name in ("first.txt", "text.txt"):
        (folder / name).write_text(TEXT)
    tokenizer = _tokenizer()
    sizes = {"vocab_size": _VOCABULARY, "max_position_embeddings": 4096}
    llama = tiny_model("llama", hidden_size=256, intermediate_size=256, **sizes)  # one block of a K-quant
    models = dict.fromkeys(
        ["model", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"], llama
    )
    models["ibm-granite/granite-3.1-1b-a400m-instruct"] = tiny_model("granitemoe", **sizes)
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    save_trained(llama, folder / "adapter")
    embedder_folder(folder / "sentence-transformers/all-MiniLM-L6-v2", "bert")
    gguf = quantize_checkpoint(folder / "model", folder / "model.gguf", "q4_k_m")
    (repository := folder / "bartowski/SmolLM2-135M-Instruct-GGUF").mkdir(parents=True)
    shutil.copy(gguf, repository / "SmolLM2-135M-Instruct-Q4_K_M.gguf")

    save_folder("idefics3", folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    picture("idefics3").save(folder / "photo.jpg")
    quantize_checkpoint(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", folder / "vision.gguf", "q8_0")

    flux = _flux(tokenizer)
    flux.save_pretrained(folder / "black-forest-labs/FLUX.1-schnell")
    save_file(flux.transformer.state_dict(), folder / "flux1-dev.safetensors")
    quantize_checkpoint(folder / "flux1-dev.safetensors", folder / "flux1-schnell-Q4_K_S.gguf", "q4_k_s")


def _tokenizer():
    pairs = ByteLevelBPETokenizer()
    pairs.train_from_iterator([TEXT], _VOCABULARY, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs._tokenizer, chat_template=_TEMPLATE, model_max_length=77, **special
    )


def _flux(tokenizer):
    sizes = {"vocab_size": _VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(intermediate_size=32, bos_token_id=1, eos_token_id=2, **sizes)
    t5 = transformers.T5Config(vocab_size=_VOCABULARY, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    vae = diffusers.AutoencoderKL(
        block_out_channels=[4], latent_channels=8, norm_num_groups=1, shift_factor=0.1, mid_block_add_attention=False
    )
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae,
        transformers.CLIPTextModel(clip),
        tokenizer,
        transformers.T5EncoderModel(t5),
        tokenizer,
        flux_transformer(),
    )
