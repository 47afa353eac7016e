"""Between ChatGLM's tensors and the parameters of `glm`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError

_NAMES = (
    ("transformer.embedding.word_embeddings.", "model.embed_tokens."),
    ("transformer.encoder.layers.", "model.layers."),
    ("transformer.encoder.final_layernorm.", "model.norm."),
    ("transformer.output_layer.", "lm_head."),
    (".self_attention.dense.", ".self_attn.o_proj."),
    (".mlp.dense_h_to_4h.", ".mlp.gate_up_proj."),
    (".mlp.dense_4h_to_h.", ".mlp.down_proj."),
)
_FUSED = ".self_attention.query_key_value."
_PROJECTIONS = tuple(f".self_attn.{letter}_proj." for letter in "qkv")
FREQUENCIES = "transformer.rotary_pos_emb.inv_freq"


def holds_chatglm(config: Mapping[str, Any], names: Iterable[str]) -> bool:
    """The model_type alone does not tell, as the caller may have laid a `glm` config over ChatGLM's."""
    return "kv_channels" in config and any(_FUSED in name for name in names)


def stored_name(name: str) -> tuple[str, int | None]:
    """The tensor that holds a parameter and, in `query_key_value`, which of the three it is."""
    for theirs, ours in _NAMES:
        name = re.sub(("^" if ours[0] != "." else "") + re.escape(ours), theirs, name)
    for index, projection in enumerate(_PROJECTIONS):
        if projection in name:
            return name.replace(projection, _FUSED), index
    return name, None


def split_attention(fused: Tensor, index: int, config: Mapping[str, Any]) -> Tensor:
    """The query, key or value rows of a weight or a bias."""
    heads, size = config["num_attention_heads"], config["kv_channels"]
    grouped = config.get("multi_query_attention")
    groups = config["multi_query_group_num"] if grouped else heads
    sizes = [heads * size, groups * size, groups * size]
    if fused.shape[:1] != (sum(sizes),):
        raise PackweightError(f"the config gives it {sum(sizes)} rows, but its shape is {list(fused.shape)}")
    if grouped:
        return fused.split(sizes)[index]
    return fused[torch.arange(len(fused), device=fused.device).view(heads, 3, size)[:, index].flatten()]


def join_attention(projections: Sequence[Tensor], config: Mapping[str, Any]) -> Tensor:
    fused = torch.cat(list(projections))
    if config["multi_query_attention"]:
        return fused
    rows = torch.arange(len(fused), device=fused.device).view(3, config["num_attention_heads"], -1)
    return fused[rows.transpose(0, 1).flatten()]


def frequencies(config: Mapping[str, Any]) -> Tensor:
    """A buffer that ChatGLM's code expects in a checkpoint, but never reads."""
    rotated = config["kv_channels"] // 2
    steps = torch.arange(0, rotated, 2, device="cpu").to(getattr(torch, config["torch_dtype"] or "float32"))
    return 1 / 10000 ** (steps / rotated)
