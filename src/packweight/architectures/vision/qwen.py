"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5."""

import math
from dataclasses import replace
from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Values
from packweight.architectures.records.qwen_vl import DEEPSTACK
from packweight.architectures.transforms import Transform
from packweight.architectures.vision import record
from packweight.architectures.vision.record import HEADS, PATCHES, POSITIONS, Names, Tower
from packweight.errors import PackweightError

WINDOW, WINDOW_PERIOD = "vision.window_size", "vision.n_wa_pattern"
MIN_PIXELS, MAX_PIXELS = "vision.image_min_pixels", "vision.image_max_pixels"

_PATH = "model.visual"
_MERGE = 2
_EPSILON = 1e-6  # transformers' is fixed. llama.cpp's converter states the language model's
_USUAL_WINDOW = 112
_UNUSED_IMAGE_SIZE = 560
_MOST_TOKENS = 4096  # llama.cpp's limit for an image, where the file has none
_OUTPUT = "mm.2.weight"

# The convolution spans two frames, and the file has one for each.
_FRAMES = Transform(
    lambda kernels, _: kernels.unflatten(0, (2, -1)).movedim(0, 2), lambda kernel, _: kernel.movedim(2, 0).flatten(0, 1)
)
_COMMON: Names = {f"{_PATH}.patch_embed.proj.weight": (PATCHES, f"{PATCHES}.1")}
_LAYER: Names = {"norm1": "ln1", "norm2": "ln2", "attn.proj": "attn_out"}


def _read(header: Header, activation: str) -> Values:
    layers, width, inner, patch = record.sizes(header)
    header.require("vision.spatial_merge_size", _MERGE)
    record.require_activation(header, "use_silu" if activation == "silu" else "use_gelu")
    return {
        "depth": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "patch_size": patch,
        "num_heads": header.get(HEADS),
        "out_hidden_size": record.shape_of(header, _OUTPUT)[0],
        "hidden_act": activation,
    }


def _write(vision: Any, image_size: int) -> Values:
    sizes = vision.depth, vision.hidden_size, vision.intermediate_size, vision.patch_size
    return record.size_keys(*sizes, vision.num_heads, image_size, _EPSILON)


def _preprocessing(header: Header, config: Any, fewest_tokens: int) -> Values:
    patch = config.vision_config.patch_size
    pixels = (_MERGE * patch) ** 2
    least, most = header.get(MIN_PIXELS, fewest_tokens * pixels), header.get(MAX_PIXELS, _MOST_TOKENS * pixels)
    return {"image_processor": {"patch_size": patch, "size": {"shortest_edge": least, "longest_edge": most}}}


def _qwen25_names(config: Any) -> Names:
    layer = _LAYER | {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}
    layer["attn.qkv"] = ("attn_q", "attn_k", "attn_v")
    merger = {f"{_PATH}.merger.ln_q": "v.post_ln", f"{_PATH}.merger.mlp.0": "mm.0", f"{_PATH}.merger.mlp.2": "mm.2"}
    return {**_COMMON, **merger, **record.blocks(f"{_PATH}.blocks", config.vision_config.depth, layer)}


def _read_qwen25(header: Header, text: Any) -> Values:
    """The last layer of each period sees the whole image. Without a period, all do."""
    vision, period = _read(header, "silu"), header.get(WINDOW_PERIOD) or 1
    vision["fullatt_block_indexes"] = list(range(period - 1, vision["depth"], period))
    vision["window_size"] = header.get(WINDOW, 0) or _USUAL_WINDOW
    return {"vision_config": vision | {"tokens_per_second": 2}}  # as in every released model


def _write_qwen25(config: Any, images: Any) -> Values:
    vision = config.vision_config
    period = min(vision.fullatt_block_indexes, default=vision.depth) + 1
    return _write(vision, _UNUSED_IMAGE_SIZE) | {"use_silu": True, WINDOW_PERIOD: period}


QWEN25_VL = Tower(
    "qwen2.5vl_merger",
    "qwen2vl",
    "qwen2_5_vl",
    names=_qwen25_names,
    read=_read_qwen25,
    write=_write_qwen25,
    preprocessing=lambda header, config: _preprocessing(header, config, fewest_tokens=4),
    processor="Qwen2_5_VLProcessor",
    image_processor=("qwen2_vl", "Qwen2VLImageProcessor"),
    token_ids={
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    marker="<|vision_start|><|image_pad|><|vision_end|>",
    tokens={"image": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"},
    output=(_OUTPUT, 0),
    transforms=((r"patch_embed\.proj\.weight", _FRAMES),),
    text_type="qwen2_5_vl_text",
    own_settings=("tokens_per_second",),
)


def _deepstack_layers(config: Any) -> list[int]:
    """Qwen3.5's configs list them too, but its model has none."""
    return list(config.vision_config.deepstack_visual_indexes) if config.model_type.startswith("qwen3_vl") else []


def _qwen3_names(config: Any) -> Names:
    layer = _LAYER | {"attn.qkv": "attn_qkv", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
    ends = {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd", "merger.norm": "v.post_ln"}
    ends |= {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for number, after in enumerate(_deepstack_layers(config)):
        for name in ("norm", "linear_fc1", "linear_fc2"):
            ends[f"deepstack_merger_list.{number}.{name}"] = f"v.deepstack.{after}.{name.removeprefix('linear_')}"
    blocks = record.blocks(f"{_PATH}.blocks", config.vision_config.depth, layer)
    return {**_COMMON, **{f"{_PATH}.{name}": stored for name, stored in ends.items()}, **blocks}


def _read_qwen3(header: Header, text: Any) -> Values:
    vision = _read(header, "gelu_pytorch_tanh") | {"num_position_embeddings": record.shape_of(header, POSITIONS)[0]}
    layers = [layer for layer in range(vision["depth"]) if f"v.deepstack.{layer}.fc1.weight" in header.shapes]
    if len(layers) != (taken := getattr(text, DEEPSTACK, 0)):
        raise PackweightError(f"it has {len(layers)} DeepStack outputs, and the language model takes {taken}")
    return {"vision_config": vision | {"deepstack_visual_indexes": layers}}


def _write_qwen3(config: Any, images: Any) -> Values:
    vision = config.vision_config
    return _write(vision, math.isqrt(vision.num_position_embeddings) * vision.patch_size) | {
        "use_gelu": True,
        "vision.spatial_merge_size": vision.spatial_merge_size,
        "vision.is_deepstack_layers": [layer in _deepstack_layers(config) for layer in range(vision.depth)],
    }


QWEN3_VL = replace(
    QWEN25_VL,
    projector="qwen3vl_merger",
    text="qwen3vl",
    model_type="qwen3_vl",
    names=_qwen3_names,
    read=_read_qwen3,
    write=_write_qwen3,
    preprocessing=lambda header, config: _preprocessing(header, config, fewest_tokens=64),
    processor="Qwen3VLProcessor",
    text_type="qwen3_vl_text",
    own_settings=(),
)

TOWERS = (
    QWEN25_VL,
    QWEN3_VL,
    replace(QWEN3_VL, text="qwen3vlmoe", model_type="qwen3_vl_moe", text_type="qwen3_vl_moe_text"),
    replace(QWEN3_VL, text="qwen35", model_type="qwen3_5", text_type=None),
    replace(QWEN3_VL, text="qwen35moe", model_type="qwen3_5_moe", text_type=None),
)
