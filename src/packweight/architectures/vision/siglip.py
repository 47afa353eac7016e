"""SmolVLM, Idefics3 and Gemma 3, whose towers are SigLIP."""

import math
from typing import Any

from packweight.architectures import transforms
from packweight.architectures.header import Header
from packweight.architectures.record import Values
from packweight.architectures.vision import record
from packweight.architectures.vision.record import EPSILON, HEADS, SCALE_FACTOR, Names, Tower
from packweight.errors import PackweightError

LONGEST_EDGE = "vision.preproc_image_size"
_USUAL_TILES = 4  # along the longest edge, in every released model
_GEMMA_POOLING = 4

# fmt: off
_LAYER: Names = {
    "layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
    "self_attn.out_proj": "attn_out", **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
}
# fmt: on


def _names(path: str, config: Any) -> Names:
    return {
        f"{path}.embeddings.patch_embedding": "v.patch_embd",
        f"{path}.embeddings.position_embedding": "v.position_embd",
        f"{path}.post_layernorm": "v.post_ln",
        **record.blocks(f"{path}.encoder.layers", config.vision_config.num_hidden_layers, _LAYER),
    }


def _read(header: Header) -> Values:
    layers, width, inner, patch = record.sizes(header)
    record.require_activation(header, "use_gelu")
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "patch_size": patch,
        "num_attention_heads": header.get(HEADS),
        "image_size": header.get("vision.image_size"),
        "layer_norm_eps": header.get(EPSILON),
        "hidden_act": "gelu_pytorch_tanh",
    }


def _write(vision: Any) -> Values:
    sizes = vision.num_hidden_layers, vision.hidden_size, vision.intermediate_size, vision.patch_size
    keys = record.size_keys(*sizes, vision.num_attention_heads, vision.image_size, vision.layer_norm_eps)
    return keys | {"use_gelu": True}


def _pooled_tokens(vision: Values, factor: int) -> int:
    side = vision["image_size"] // vision["patch_size"]
    if factor < 1 or side % factor:
        raise PackweightError(f"its {side} patches on a side cannot be merged by {factor}")
    return (side // factor) ** 2


def _read_idefics3(header: Header, text: Any) -> Values:
    vision, factor = _read(header), header.get(SCALE_FACTOR)
    _pooled_tokens(vision, factor)
    return {"vision_config": vision, "scale_factor": factor, "pad_token_id": text.pad_token_id}


def _idefics3_preprocessing(header: Header, config: Any) -> Values:
    tile = config.vision_config.image_size
    sizes = {"size": header.get(LONGEST_EDGE, _USUAL_TILES * tile), "max_image_size": tile}
    return {
        "image_processor": {name: {"longest_edge": size} for name, size in sizes.items()},
        "image_seq_len": _pooled_tokens(vars(config.vision_config), config.scale_factor),
    }


IDEFICS3 = Tower(
    "idefics3",
    "llama",
    "idefics3",
    names=lambda config: (
        _names("model.vision_model", config) | {"model.connector.modality_projection.proj": "mm.model.fc"}
    ),
    read=_read_idefics3,
    write=lambda config, images: (
        _write(config.vision_config) | {SCALE_FACTOR: config.scale_factor, LONGEST_EDGE: images.size["longest_edge"]}
    ),
    preprocessing=_idefics3_preprocessing,
    processor="Idefics3Processor",
    image_processor=("idefics3", "Idefics3ImageProcessor"),
    token_ids={"image_token_id": "<image>"},
    marker="<image>",
    tokens={"around": "<fake_token_around_image>"},
    output=("mm.model.fc.weight", 0),
    text_prefix="model.text_model.",
    written_too=("smolvlm",),
)


def _read_gemma3(header: Header, text: Any) -> Values:
    if text.final_logit_softcapping:
        raise PackweightError("its language model caps its logits, which transformers' multimodal Gemma 3 does not")
    vision = _read(header) | {"model_type": "siglip_vision_model", "vision_use_head": False}
    tokens = _pooled_tokens(vision, header.get(SCALE_FACTOR, _GEMMA_POOLING))
    return {"vision_config": vision, "mm_tokens_per_image": tokens}


def _write_gemma3(config: Any, images: Any) -> Values:
    vision = config.vision_config
    factor = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
    return _write(vision) | {SCALE_FACTOR: factor}


GEMMA3 = Tower(
    "gemma3",
    "gemma3",
    "gemma3",
    names=lambda config: {
        **_names("model.vision_tower", config),
        "model.multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
        "model.multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
    },
    read=_read_gemma3,
    write=_write_gemma3,
    preprocessing=lambda header, config: {
        "image_processor": {"size": dict.fromkeys(("height", "width"), config.vision_config.image_size)},
        "image_seq_length": config.mm_tokens_per_image,
    },
    processor="Gemma3Processor",
    image_processor=("gemma3", "Gemma3ImageProcessor"),
    token_ids={
        "image_token_index": "<image_soft_token>",
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
    },
    marker="<start_of_image>",
    tokens={"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    # Its id lies past the end of the vocabulary that most files have.
    optional_tokens={"image_token": "<image_soft_token>"},
    output=("mm.input_projection.weight", 1),
    transforms=((r"mm_soft_emb_norm", transforms.PLUS_ONE),),
)
