"""Gemma 4's vision tower."""

from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Values
from packweight.architectures.transforms import Transform
from packweight.architectures.vision import record
from packweight.architectures.vision.record import EPSILON, HEADS, POSITIONS, SCALE_FACTOR, Names, Tower

# No key says whether an image's tokens see each other. llama.cpp knows E2B and E4B, where they do not, by their width.
_CAUSAL_WIDTHS = (1536, 2560)
_POOLING = 3
_UNUSED_IMAGE_SIZE = 224

# fmt: off
_CLIPPED: Names = {
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"}, "self_attn.o_proj": "attn_out",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}
_LAYER: Names = {
    **_CLIPPED, **{f"{name}.linear": stored for name, stored in _CLIPPED.items()},
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm",
}
# fmt: on

# The model multiplies a patch's pixels, each with its three colours. The file has a convolution.
_CONVOLUTION = Transform(
    lambda kernel, _: kernel.permute(0, 2, 3, 1).flatten(1),
    lambda matrix, config: matrix.unflatten(1, (config.vision_config.patch_size, -1, 3)).permute(0, 3, 1, 2),
)


def _names(config: Any) -> Names:
    path = "model.vision_tower"
    return {
        f"{path}.patch_embedder.input_proj": "v.patch_embd",
        f"{path}.patch_embedder.position_embedding_table": POSITIONS,
        f"{path}.std_bias": "v.std_bias",
        f"{path}.std_scale": "v.std_scale",
        "model.embed_vision.embedding_projection": "mm.input_projection",
        **record.blocks(f"{path}.encoder.layers", config.vision_config.num_hidden_layers, _LAYER),
    }


def _read(header: Header, text: Any) -> Values:
    layers, width, inner, patch = record.sizes(header)
    heads = header.get(HEADS)
    vision = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "patch_size": patch,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "rms_norm_eps": header.get(EPSILON),
        "pooling_kernel_size": header.get(SCALE_FACTOR, _POOLING),
        "position_embedding_size": record.shape_of(header, POSITIONS)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in header.shapes,
        "standardize": "v.std_bias" in header.shapes,
    }
    # An image's tokens take the padding token's inputs for each layer.
    changes: Values = {"pad_token_id": 0}
    if text.use_bidirectional_attention != "all":
        changes["use_bidirectional_attention"] = None if text.hidden_size in _CAUSAL_WIDTHS else "vision"
    return {"vision_config": vision, "text_config": changes}


def _write(config: Any, images: Any) -> Values:
    vision = config.vision_config
    sizes = vision.num_hidden_layers, vision.hidden_size, vision.intermediate_size, vision.patch_size
    keys = record.size_keys(*sizes, vision.num_attention_heads, _UNUSED_IMAGE_SIZE, vision.rms_norm_eps)
    return keys | {"use_gelu": True, SCALE_FACTOR: vision.pooling_kernel_size}


GEMMA4 = Tower(
    "gemma4v",
    "gemma4",
    "gemma4",
    names=_names,
    read=_read,
    write=_write,
    preprocessing=lambda header, config: {
        "image_processor": {name: getattr(config.vision_config, name) for name in ("patch_size", "pooling_kernel_size")}
    },
    processor="Gemma4Processor",
    image_processor=("gemma4", "Gemma4ImageProcessor"),
    token_ids={
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
        "video_token_id": "<|video|>",
        "audio_token_id": "<|audio|>",
        "boa_token_id": "<|audio>",
        "eoa_token_index": "<audio|>",
    },
    marker="<|image|>",
    tokens={"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
    optional_tokens={"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    output=("mm.input_projection.weight", 0),
    transforms=((r"patch_embedder\.input_proj", _CONVOLUTION),),
)
