"""Falcon-H1, in which each layer has attention beside Mamba 2, and a multiplier at every turn."""

from typing import Any

import torch
from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.record import FOLDED, Multipliers, Rule, Values
from packweight.architectures.records import mamba
from packweight.architectures.records.common import DECODER, SILU_DECODER, layer, variant

_SINGLE = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
_NEUTRAL = {f"{name}_multiplier": 1.0 for name in _SINGLE} | {
    "mlp_multipliers": [1.0] * 2,
    "ssm_multipliers": [1.0] * 5,
}


def _inner_size(config: Any) -> int:
    return config.mamba_d_ssm or int(config.mamba_expand * config.hidden_size)


def _row_factors(name: str, config: Any) -> Tensor:
    *_, module, parameter = name.split(".")
    is_weight = parameter == "weight"  # a multiplier of the input does not reach the bias
    if module == "in_proj":
        inner, state = _inner_size(config), config.mamba_n_groups * config.mamba_d_state
        rows = torch.tensor([inner, inner, state, state, config.mamba_n_heads])
        return torch.tensor(config.ssm_multipliers).repeat_interleave(rows) * config.ssm_in_multiplier**is_weight
    attention = config.attention_in_multiplier**is_weight
    factors = {
        "embed_tokens": config.embedding_multiplier,
        "q_proj": attention,
        "k_proj": attention * config.key_multiplier,
        "v_proj": attention,
        "o_proj": config.attention_out_multiplier,
        "out_proj": config.ssm_out_multiplier,
        "gate_proj": config.mlp_multipliers[0],
        "down_proj": config.mlp_multipliers[1],
        "lm_head": config.lm_head_multiplier,
    }
    if config.tie_word_embeddings:  # the head has the embedding's factor then, and the norm before it the rest
        factors["lm_head"] = config.embedding_multiplier
        factors["final_layernorm"] = config.lm_head_multiplier / config.embedding_multiplier
    return torch.tensor([factors.get(module, 1.0)])


def _read_mamba(header: Header, values: Values) -> Values:
    return {
        "mamba_d_ssm": header.get("ssm.inner_size"),
        "mamba_conv_bias": mamba.has_convolution_bias(header),
        "mamba_rms_norm": "blk.0.ssm_norm.weight" in header.shapes,
    }


# fmt: off
FALCON_H1 = variant(
    SILU_DECODER, "falcon-h1", "falcon_h1",
    tensors={"model.final_layernorm": "output_norm"} | mamba.tensors("mamba") | layer({
        "pre_ff_layernorm.weight": "ffn_norm", "post_attention_layernorm": None,
        **{f"feed_forward.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    }),
    keys=mamba.KEYS, defaults={"mamba_norm_before_gate": False, FOLDED: True},
    rules=(*DECODER.rules, Rule(_read_mamba, lambda config: {"ssm.inner_size": _inner_size(config)})),
    transforms=mamba.transforms_of("mamba", "mamba_n_groups"), multipliers=Multipliers(_NEUTRAL, _row_factors),
)
# fmt: on

RECORDS = (FALCON_H1,)
