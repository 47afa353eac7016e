"""T5 and UMT5: their encoders alone, and whole."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packweight.architectures import rules
from packweight.architectures.header import Header
from packweight.architectures.matrices import HEAD
from packweight.architectures.record import Architecture, Rule, Values
from packweight.architectures.records.common import layer, variant
from packweight.architectures.transforms import Transform
from packweight.errors import PackweightError

# The first T5 scales its decoder's output, and llama.cpp never does. So we multiply the scale into the last norm, and
# state it in this key of our own. llama.cpp's converter does neither.
_FOLDED = "folded_logit_scale"
_LAST_NORM = "dec.output_norm.weight"
_FOLD = Transform(
    lambda norm, config: norm.float() * config.d_model**0.5, lambda norm, config: norm.float() / config.d_model**0.5
)


def _is_gated(header: Header) -> bool:
    return "enc.blk.0.ffn_gate.weight" in header.shapes


def _scales(config: Any) -> bool:
    return getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)


def _read_decoder(header: Header, values: Values) -> Values:
    layers = header.get("decoder_block_count", values["num_layers"])
    if not 0 < layers <= sum(name.endswith(".cross_attn_q.weight") for name in header.shapes):
        raise PackweightError(f"it declares {layers} decoder layers and has tensors for fewer")
    # Some files of the first T5 have a copy of the embedding as their head.
    is_first_t5 = HEAD not in header.shapes or not _is_gated(header)
    return {
        "num_decoder_layers": layers,
        "decoder_start_token_id": header.get("decoder_start_token_id", 0),
        "scale_decoder_outputs": header.get(_FOLDED) != 1 if _FOLDED in header.keys else is_first_t5,
    }


def _write_decoder(config: Any) -> Values:
    return {
        "decoder_block_count": config.num_decoder_layers,
        "decoder_start_token_id": getattr(config, "decoder_start_token_id", None),
        _FOLDED: config.d_model**-0.5 if _scales(config) else 1.0,
    }


def _stack(part: str, gated: bool, attentions: Mapping[str, str]) -> Values:
    names = {}
    for number, (module, stored) in enumerate(attentions.items()):
        names[f"{number}.layer_norm"] = f"{stored}_norm"
        names[f"{number}.{module}.relative_attention_bias"] = f"{stored}_rel_b"
        names |= {f"{number}.{module}.{x}": f"{stored}_{x}" for x in "qkvo"}
    matrices = ({"wi_0": "ffn_gate", "wi_1": "ffn_up"} if gated else {"wi": "ffn_up"}) | {"wo": "ffn_down"}
    names[f"{len(attentions)}.layer_norm"] = "ffn_norm"
    names |= {f"{len(attentions)}.DenseReluDense.{module}": stored for module, stored in matrices.items()}
    blocks = layer(names, model=f"{part}.block.{{}}.layer.", file=f"{part[:3]}.blk.{{}}.")
    return {f"{part}.final_layer_norm": f"{part[:3]}.output_norm", **blocks}


# fmt: off
def _encoder(model_type: str, gated: bool) -> Architecture:
    def when(header: Header) -> bool:  # each of UMT5's layers has its own positions
        return (_is_gated(header), "enc.blk.1.attn_rel_b.weight" in header.shapes) == (gated, model_type == "umt5")

    return Architecture(
        "t5encoder", model_type, model_class=f"{model_type.upper()}EncoderModel",
        tensors={"shared": "token_embd", **_stack("encoder", gated, {"SelfAttention": "attn"})},
        keys={
            "num_layers": "block_count", "d_model": "embedding_length", "d_ff": "feed_forward_length",
            "num_heads": "attention.head_count", "d_kv": "attention.key_length",
            "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
            "relative_attention_num_buckets": "attention.relative_buckets_count",
        },
        defaults={"relative_attention_max_distance": 128}, rules=(rules.T5_SETTINGS,),
        when=when, writes=lambda config: config.is_gated_act == gated,
    )


def _whole(model_type: str, gated: bool, folded: bool) -> Architecture:
    encoder, attentions = _encoder(model_type, gated), {"SelfAttention": "attn", "EncDecAttention": "cross_attn"}
    return variant(
        encoder, "t5", model_type, model_class=f"{model_type.upper()}ForConditionalGeneration",
        tensors={"lm_head": "output", **_stack("decoder", gated, attentions)},
        rules=(*encoder.rules, Rule(_read_decoder, _write_decoder)), layout_keys=(_FOLDED,),
        transforms=((r"decoder\.final_layer_norm", _FOLD),) if folded else (),
        when=lambda header: encoder.when(header) and (header.get(_FOLDED, 1) != 1) == folded,
        writes=lambda config: encoder.writes(config) and _scales(config) == folded,
    )
# fmt: on


def _encoder_named_t5(model_type: str, gated: bool) -> Architecture:
    """Some text encoders of diffusion models are stored so."""
    encoder = _encoder(model_type, gated)
    return replace(encoder, name="t5", when=lambda header: encoder.when(header) and _LAST_NORM not in header.shapes)


_KINDS = list(itertools.product(("t5", "umt5"), (True, False)))
RECORDS = (
    *(_encoder(*kind) for kind in _KINDS),
    *(_whole(*kind, folded) for kind in _KINDS for folded in (False, True)),
    *(_encoder_named_t5(*kind) for kind in _KINDS),
)
