"""T5 and UMT5."""

from collections.abc import Mapping
from typing import Any

from packweight.architectures import rules
from packweight.architectures.record import Architecture
from packweight.architectures.records.common import (
    layer,
    variant,
)

# fmt: off


def _t5_layer(names: Mapping[str, str]) -> dict[str, Any]:
    return layer(names, model="encoder.block.{}.layer.", file="enc.blk.{}.")


T5_ENCODER = Architecture(
    "t5encoder", "t5", model_class="T5EncoderModel",
    tensors={
        "shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm",
        **_t5_layer({
            "0.layer_norm": "attn_norm", "0.SelfAttention.relative_attention_bias": "attn_rel_b",
            **{f"0.SelfAttention.{x}": f"attn_{x}" for x in "qkvo"},
            "1.layer_norm": "ffn_norm", "1.DenseReluDense.wo": "ffn_down", "1.DenseReluDense.wi_0": "ffn_gate",
            "1.DenseReluDense.wi_1": "ffn_up", "1.DenseReluDense.wi": "ffn_up",
        }),
    },
    keys={
        "num_layers": "block_count", "d_model": "embedding_length", "d_ff": "feed_forward_length",
        "num_heads": "attention.head_count", "d_kv": "attention.key_length",
        "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
        "relative_attention_num_buckets": "attention.relative_buckets_count",
    },
    defaults={"relative_attention_max_distance": 128},
    rules=(rules.T5_SETTINGS,),
)
UNGATED_T5_ENCODER = variant(
    T5_ENCODER, "t5encoder", "t5", tensors=_t5_layer({"1.DenseReluDense.wi": "ffn_up"}),
    when=lambda header: "enc.blk.0.ffn_gate.weight" not in header.shapes,
)
UMT5_ENCODER = variant(
    T5_ENCODER, "t5encoder", "umt5", model_class="UMT5EncoderModel",
    when=lambda header: "enc.blk.1.attn_rel_b.weight" in header.shapes,
)
UNGATED_UMT5_ENCODER = variant(
    UNGATED_T5_ENCODER, "t5encoder", "umt5", model_class="UMT5EncoderModel",
    when=lambda header: UNGATED_T5_ENCODER.when(header) and UMT5_ENCODER.when(header),
)
# fmt: on

RECORDS = (T5_ENCODER, UNGATED_T5_ENCODER, UMT5_ENCODER, UNGATED_UMT5_ENCODER)
