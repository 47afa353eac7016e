"""Tiny random encoders as sentence-transformers folders, and whole T5 models."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEXTS = ["The cat sat on it.", "Hi", "A longer text, which no window of 8 tokens covers!", "far " * 40, "packed"]
WIDTH = 32

_SIZES = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"max_position_embeddings": 64, "vocab_size": 104, "pad_token_id": 0}
_ENDS = {"bos_token_id": 1, "eos_token_id": 2}
_WINDOWS = _ENDS | {"num_hidden_layers": 3}
_T5 = {"vocab_size": 48, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 2}
_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}

# The model type, its settings, and the pooling.
ENCODERS = {
    "bert": ("bert", {}, "mean"),
    "distilbert": ("distilbert", {"hidden_dim": 32}, "lasttoken"),
    "roberta": ("roberta", _ENDS | {"max_position_embeddings": 65, "type_vocab_size": 1}, "cls"),
    # The published configs have layer_norm_eps beside norm_eps, and llama.cpp's converter needs it.
    "modernbert": (
        "modernbert",
        _WINDOWS | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2, "layer_norm_eps": 1e-5},
        "cls",
    ),
    "gemma": (
        "gemma3_text",
        _WINDOWS
        | {"sliding_window": 8, "use_bidirectional_attention": True, "sliding_window_pattern": 6}
        | {"num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 8, "query_pre_attn_scalar": 8},
        "mean",
    ),
}
WHOLE_T5 = {
    "t5": ("t5", {}),
    "flan_t5": ("t5", _FLAN | {"num_decoder_layers": 1}),
    "umt5": ("umt5", _FLAN),
}
# What llama.cpp cannot compute: the pooling, a Dense module's activation, and settings of the encoder and the whole.
OTHER_POOLINGS = {
    "max": {"mode": "max"},
    "joined": {"mode": ["weightedmean", "mean_sqrt_len_tokens", "cls"]},
    "dense": {"mode": "cls", "dense": [(16, "Tanh")], "whole": {"truncate_dim": 8}},
}
PROMPTS = {"prompts": {"query": "ask: ", "document": "say: "}, "default_prompt_name": "document"}


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        centre, spread = (0, 0.2) if parameter.dim() > 1 else (0.5, 0.3)
        parameter.data = torch.normal(centre, spread, parameter.shape, generator=generator).bfloat16().float()
    return model.eval()


def whole_t5(name, **changes):
    model_type, settings = WHOLE_T5[name]
    config = transformers.AutoConfig.for_model(model_type, decoder_start_token_id=0, **_T5 | settings | changes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if settings:
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
        model.all_tied_weights_keys.pop("lm_head.weight", None)
    return randomized(model)


def embedder_folder(folder, name, **changes):
    model_type, settings, mode = ENCODERS[name]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings | changes)
    randomized(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    (_word_pieces() if name in ("bert", "distilbert") else _bytes()).save_pretrained(folder)
    return write_modules(folder, mode, [(64, "Identity"), (WIDTH, "Identity")] if name == "gemma" else [])


def write_modules(folder, mode, dense=(), normalize=True, encoder=None, whole=None):
    """`dense` has the width and the activation of each layer."""
    modules, width = {"": "Transformer", "1_Pooling": "Pooling"}, WIDTH
    files = {"1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode": mode}}
    for rows, activation in dense:
        modules[path := f"{len(modules)}_Dense"] = "Dense"
        state = {"linear.weight": (torch.arange(rows * width) ** 2 % 17 - 8).view(rows, width) / 32}
        state |= {} if activation == "Identity" else {"linear.bias": torch.arange(rows) / rows}
        (folder / path).mkdir()
        save_file(state, folder / path / "model.safetensors")
        sizes, width = {"in_features": width, "out_features": rows, "bias": len(state) == 2}, rows
        files[f"{path}/config.json"] = sizes | {"activation_function": f"torch.nn.{activation}"}
    modules |= {f"{len(modules)}_Normalize": "Normalize"} if normalize else {}
    files["modules.json"] = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(modules.items())
    ]
    files |= {"sentence_bert_config.json": encoder or {}, "config_sentence_transformers.json": whole or {}}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def _word_pieces():
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *letters, *".,!:", *(f"##{c}" for c in letters), "the"]
    return transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}, model_max_length=64)


def _bytes():
    tokens = ["<pad>", "<s>", "</s>", "\u0120", "\u010a", *map(chr, range(33, 127)), "\u0120t"]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("\u0120", "t")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=64, **special)
