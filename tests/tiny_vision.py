"""Small random vision-language models with their processors, made by transformers alone."""

import importlib
import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = _TEXT | {"head_dim": 16}
_WINDOWS = _HEADS | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [3, 3, 2]}}
_LINEAR = _TEXT | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _SECTIONS["rope_parameters"] | {"partial_rotary_factor": 0.5},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_SIGLIP = _TOWER | {"image_size": 32}
_QWEN = {"hidden_size": 32, "intermediate_size": 16, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
_QWEN3 = _QWEN | {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
_QWEN35 = _QWEN3 | {"deepstack_visual_indexes": []}
_STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}

_QWEN_IDS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA3_NAMES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_NAMES = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_GEMMA4_NAMES |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>", "<end_of_utterance>"]


def _qwen(text, vision, processor="Qwen3VL"):
    patch = vision["patch_size"]
    size = {"shortest_edge": (4 if processor != "Qwen3VL" else 64) * 4 * patch**2, "longest_edge": 4096 * 4 * patch**2}
    return {
        "config": {"text_config": text, "vision_config": vision},
        "ids": _QWEN_IDS,
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": (processor, {}),
        "images": ("Qwen2VL", {"patch_size": patch, "size": size, **_STATISTICS}),
        "picture": (18 * patch, 16 * patch),
    }


# "picture" is a size that neither transformers nor llama.cpp changes.
FAMILIES = {
    "idefics3": {
        "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP, "scale_factor": 4},
        "ids": {"image_token_id": "<image>"},
        "tokens": _SMOL_TOKENS,
        "marker": "<image>",
        "processor": ("Idefics3", {"image_seq_len": 4}),
        "images": ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, **_STATISTICS}),
        "picture": (64, 32),
    },
    "gemma3": {
        "config": {
            "text_config": _WINDOWS | {"query_pre_attn_scalar": 16},
            "vision_config": _SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "ids": {f"{name}_index": token for name, token in _GEMMA3_NAMES.items()},
        "names": _GEMMA3_NAMES,
        "marker": "<start_of_image>",
        "processor": ("Gemma3", {"image_seq_length": 16}),
        "images": ("Gemma3", {"size": {"height": 32, "width": 32}, "image_seq_length": 16, **_STATISTICS}),
        "picture": (32, 32),
    },
    "gemma4": {
        "config": {
            "text_config": _WINDOWS
            | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "use_bidirectional_attention": "vision"},
            "vision_config": _TOWER
            | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 80}
            | {"use_clipped_linears": True, "standardize": True},
        },
        "ids": {
            f"{name}_{'index' if name == 'eoa_token' else 'id'}": token
            for name, token in (_GEMMA4_NAMES | {"video_token": "<|video|>"}).items()
        },
        "names": _GEMMA4_NAMES,
        "marker": "<|image|>",
        "processor": ("Gemma4", {"feature_extractor": None}),
        "images": ("Gemma4", {"patch_size": 4}),
        "picture": (240, 168),
    },
    "qwen2_5_vl": _qwen(_TEXT | _SECTIONS, _QWEN | {"patch_size": 8, "fullatt_block_indexes": [1]}, "Qwen2_5_VL"),
    "qwen3_vl": _qwen(_HEADS | _SECTIONS, _QWEN3),
    "qwen3_vl_moe": _qwen(_HEADS | _SECTIONS | _EXPERTS, _QWEN3),
    "qwen3_5": _qwen(_LINEAR, _QWEN35),
    "qwen3_5_moe": _qwen(_LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 8}, _QWEN35),
}
for name in ("qwen3_5", "qwen3_5_moe"):  # whose tokenizer class would add it
    FAMILIES[name]["tokens"] = ["<|endoftext|>"]
FAMILIES["gemma3"]["config"]["text_config"] |= {"num_hidden_layers": 6, "layer_types": None}
FAMILIES["gemma4"]["config"]["text_config"] |= {"sliding_window": 400}

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %};"
    "{% endfor %}assistant:"
)
QUESTION = "What is this?"


@pytest.fixture
def importable_processor(request):
    """Gemma 4's needs torchvision in transformers 5.17."""
    if re.search("gemma_?4", request.node.name):
        pytest.importorskip("transformers.models.gemma4.processing_gemma4")


def tiny_tokenizer(family):
    facts = FAMILIES[family]
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    pairs = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    pairs.add_special_tokens([*pieces[:3], *facts.get("tokens", ()), *facts["ids"].values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs,
        chat_template=_TEMPLATE.replace("MARKER", facts["marker"]),
        **{"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"} | facts.get("names", {}),
    )


def tiny_vision_model(family, model_type=None, text=(), vision=(), **changes):
    """Its values are those of bfloat16."""
    facts, tokenizer = FAMILIES[family], tiny_tokenizer(family)
    settings = json.loads(json.dumps(facts["config"]))
    sizes = ["vocab_size", *["vocab_size_per_layer_input"] * (family == "gemma4")]
    settings["text_config"] |= dict.fromkeys(sizes, len(tokenizer)) | dict(text)
    settings["vision_config"] |= dict(vision)
    settings |= {name: tokenizer.convert_tokens_to_ids(token) for name, token in facts["ids"].items()}
    config = transformers.AutoConfig.for_model(model_type or family, **settings | changes)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        centre, spread = (0, 0.15) if tensor.dim() > 1 else (0.5, 0.3)
        centre = {"min": -1.5, "max": 1.5}.get(name[-3:], centre)
        tensor.copy_(torch.normal(centre, spread, tensor.shape, generator=generator).bfloat16())
    return model.eval()


def stock_processor(family, **changes):
    """Without its video processor, which would need torchvision."""
    (processor, settings), (images, image_settings) = FAMILIES[family]["processor"], FAMILIES[family]["images"]
    stock, tokenizer = getattr(transformers, f"{processor}Processor"), tiny_tokenizer(family)
    settings = settings | ({"video_processor": None} if "video_processor" in stock.get_attributes() else {})
    package = {"Qwen2VL": "qwen2_vl"}.get(images, images.lower())
    module = importlib.import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    images = getattr(module, f"{images}ImageProcessorPil")(**image_settings | changes)
    with mock.patch.object(stock, "check_argument_for_proper_class"):
        return stock(image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings)


def save_folder(family, folder, model=None, **changes):
    model, processor = model or tiny_vision_model(family), stock_processor(family, **changes)
    for part in (model, processor.tokenizer, processor.image_processor):
        part.save_pretrained(folder)
    settings = {name: value for name, value in FAMILIES[family]["processor"][1].items() if value}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return model


def picture(family, seed=0):
    width, height = FAMILIES[family]["picture"]
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def inputs_of(processor, *images):
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": QUESTION}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": parts}], **options)


@torch.no_grad()
def last_logits(model, inputs):
    return model(**inputs).logits[0, -8:].clone()
