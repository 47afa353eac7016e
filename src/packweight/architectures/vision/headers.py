"""A tower's header in today's terms of llama.cpp, from an mmproj file of any age or from a model file of Ollama's."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.vision import qwen, siglip
from packweight.architectures.vision.record import EPSILON, PATCHES, SCALE_FACTOR, shape_of
from packweight.errors import PackweightError

Shapes = Mapping[str, tuple[int, ...]]

_HALF = {"vision.image_mean": [0.5] * 3, "vision.image_std": [0.5] * 3}
_QWEN3 = "qwen3vl_merger", {"use_gelu": True, **_HALF}
# Ollama's architecture -> the projector, and the keys that its engine knows without being told.
_OLLAMA: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3", {"use_gelu": True, EPSILON: 1e-6, **_HALF}),
    "gemma4": ("gemma4v", {EPSILON: 1e-6}),
    "qwen25vl": ("qwen2.5vl_merger", {"use_silu": True}),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _QWEN3),
}
_OLLAMA_NAMES = {
    r"patch_embd_0|patch_embed(ding)?": "patch_embd",
    r"patch_embd_1\.weight": "patch_embd.weight.1",
    r"position_embedding|pos_embed": "position_embd",
    r"post_layernorm|(?<=^v\.)merger\.(norm|ln_q)": "post_ln",
    r"^v\.merger\.(linear_fc1|mlp\.0)": "mm.0",
    r"^v\.merger\.(linear_fc2|mlp\.2)": "mm.2",
    r"^mm\.mm_": "mm.",
    r"\.(?:layer_)?norm([12])\.": r".ln\1.",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
    r"linear_(fc[12])": r"\1",
    r"attn_output": "attn_out",
}
_USUAL_FULL_LAYERS = (7, 15, 23, 31)
_STATISTICS = ("vision.image_mean", "vision.image_std")
_SMALLEST = {
    **dict.fromkeys((SCALE_FACTOR, siglip.LONGEST_EDGE, qwen.MAX_PIXELS), 1),
    **dict.fromkeys((qwen.WINDOW, qwen.WINDOW_PERIOD, qwen.MIN_PIXELS), 0),
}


def is_of_tower(name: str) -> bool:
    return name.startswith(("v.", "mm.")) and not name.startswith("mm.a.")  # the last is for sound


def tower_header(metadata: Mapping[str, Any], shapes: Shapes, read: Callable[[str], Tensor]) -> Header:
    """The key `projector_type` says which tower it is."""
    architecture = str(metadata.get("general.architecture"))
    keys = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}
    header = Header(architecture, keys, {name: shape for name, shape in shapes.items() if is_of_tower(name)}, read)
    if not header.shapes:
        raise PackweightError("it holds no vision tower")
    if architecture != "clip":
        return _checked(_from_ollama(header))
    projector = header.get("projector_type", None) or header.get("vision.projector_type", "mlp")
    return _checked(_with_up_first(header.with_keys({"projector_type": projector})))


def _checked(header: Header) -> Header:
    """The values that no tensor's shape confirms, and that would fail only at the first image."""
    for key, value in header.keys.items():
        if key in _STATISTICS:
            is_valid = isinstance(value, list) and len(value) >= 3 and all(map(math.isfinite, value))
            is_valid = is_valid and (key.endswith("mean") or min(value[:3]) > 0)
        else:
            is_valid = key not in _SMALLEST or (type(value) is int and value >= _SMALLEST[key])
        if not is_valid:
            raise PackweightError(f"{header.architecture}.{key} is {value!r:.80}")
    return header


def _renamed(header: Header, rename: Callable[[str], str]) -> Header:
    stored = {rename(name): name for name in header.shapes}
    shapes = {name: header.shapes[old] for name, old in stored.items()}
    return replace(header, shapes=shapes, read=lambda name: header.read(stored[name]))


def _with_up_first(header: Header) -> Header:
    """Files from before mid-2025 call the two feed-forward matrices by each other's names."""
    down, width = header.shapes.get("v.blk.0.ffn_down.weight"), header.get("vision.embedding_length", None)
    if not down or down[0] == width or down[-1] != width:
        return header
    swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return _renamed(header, lambda name: re.sub("ffn_up|ffn_down", lambda found: swaps[found[0]], name))


def _from_ollama(header: Header) -> Header:
    if header.architecture not in _OLLAMA:
        raise PackweightError(f"the tower inside a {header.architecture!r:.80} file is not known")
    projector, known = _OLLAMA[header.architecture]
    keys: dict[str, Any] = (
        known | {key: value for key, value in header.keys.items() if value} | {"projector_type": projector}
    )
    if projector == "gemma3":
        side = header.get("vision.image_size") // header.get("vision.patch_size")
        keys[SCALE_FACTOR] = side // round(header.get("mm.tokens_per_image", 256) ** 0.5)
    keys[qwen.WINDOW_PERIOD] = keys.get("vision.fullatt_block_indexes", _USUAL_FULL_LAYERS)[0] + 1
    keys[qwen.MIN_PIXELS], keys[qwen.MAX_PIXELS] = keys.get("vision.shortest_edge"), keys.get("vision.longest_edge")
    after = keys.get("vision.deepstack_visual_indexes", ())

    def rename(name: str) -> str:
        for pattern, usual in _OLLAMA_NAMES.items():
            name = re.sub(pattern, usual, name)
        return re.sub(r"deepstack_merger\.(\d+)", lambda found: f"deepstack.{after[int(found[1])]}", name)

    # The limits of Gemma 4's layers are stored once more as one tensor.
    shapes = {name: shape for name, shape in header.shapes.items() if name != "v.clamp_data"}
    header = _renamed(replace(header, keys={}, shapes=shapes).with_keys(keys), rename)
    return _as_qwen3(header) if projector == _QWEN3[0] else header


def _as_qwen3(header: Header) -> Header:
    """Ollama has Q, K and V apart, and both frames' kernels in one tensor [width * 3, 2, patch, patch]."""
    shapes = {name: shape for name, shape in header.shapes.items() if not re.search(r"\.attn_[qkv]\.", name)}
    for name, (rows, *rest) in header.shapes.items():
        if ".attn_q." in name:
            if any(shape_of(header, name.replace("attn_q", f"attn_{x}")) != (rows, *rest) for x in "kv"):
                raise PackweightError(f"{name} differs in shape from its keys or values")
            shapes[name.replace("attn_q", "attn_qkv")] = (3 * rows, *rest)
    rows, frames, *patch = shape_of(header, PATCHES)
    if rows % 3 or frames != 2:
        raise PackweightError("its patches are not of three colours and two frames")
    shapes[PATCHES] = shapes[f"{PATCHES}.1"] = (rows // 3, 3, *patch)

    def read(name: str) -> Tensor:
        if name.startswith(PATCHES):
            return header.read(PATCHES).float()[:, int(name != PATCHES)].reshape(shapes[name])
        if name in header.shapes:
            return header.read(name)
        return joined([header.read(name.replace("attn_qkv", f"attn_{x}")) for x in "qkv"])

    return replace(header, shapes=shapes, read=read)


def joined(pieces: list[Tensor]) -> Tensor:
    """Their rows. A quantizer may have packed only some of them."""
    if len({type(piece) for piece in pieces}) > 1:
        pieces = [piece if type(piece) is Tensor else piece.dequantize() for piece in pieces]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
