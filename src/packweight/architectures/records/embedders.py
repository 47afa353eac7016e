"""Encoders for sentence embeddings: BERT, ModernBERT and EmbeddingGemma. Their pooling is no part of the model."""

from typing import Any

from packweight.architectures import rules
from packweight.architectures.header import Header
from packweight.architectures.record import Architecture, Rule, Values
from packweight.architectures.records.common import layer, variant
from packweight.architectures.records.gemma import GEMMA3
from packweight.architectures.rope import rope_by_layer_type
from packweight.errors import PackweightError

_SLIDING = "sliding_attention"
_TOKEN_TYPES = "token_types.weight"
# What llama.cpp gates with for each name. Any other is GELU.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_new"),
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    "geglu": "gelu_new",
    "reglu": "relu",
}


def _read_encoder(header: Header, values: Values) -> Values:
    header.require("attention.causal", False)
    if "cls.output.weight" in header.shapes:
        raise PackweightError("it is a reranker or a classifier, and only embedders are read")
    return {}


def _read_bert(header: Header, values: Values) -> Values:
    """llama.cpp's converter drops BERT's pooler. We keep it where llama.cpp has a place for it."""
    return {
        "type_vocab_size": header.shapes[_TOKEN_TYPES][0],
        "has_pooler": "cls.weight" in header.shapes,
        "num_key_value_heads": values["num_attention_heads"],  # to cut a fused attn_qkv
    }


def _read_distilbert(header: Header, values: Values) -> Values:
    header.require("attention.layer_norm_epsilon", 1e-12)
    return {"num_key_value_heads": values["n_heads"]}


def _read_modern_bert(header: Header, values: Values) -> Values:
    layers, window = values["num_hidden_layers"], header.get("attention.sliding_window", 0)
    slides = header.get("attention.sliding_window_pattern", 3)
    if not isinstance(slides, list):  # here each period begins with its full layer
        slides = [not slides or number % slides for number in range(layers)]
    return {
        "head_dim": values["hidden_size"] // values["num_attention_heads"],
        "hidden_activation": _ACTIVATIONS.get(header.get("hidden_activation", "gelu"), "gelu"),
        "layer_types": [_SLIDING if slide and window else rules.FULL for slide in slides[:layers]],
        "local_attention": window or 2 * values["max_position_embeddings"],
    }


def _write_modern_bert(config: Any) -> Values:
    slides, activation = [kind == _SLIDING for kind in config.layer_types], config.hidden_activation
    usual = slides == [number % 3 != 0 for number in range(len(slides))]
    return {
        "attention.sliding_window": config.local_attention if any(slides) else 0,
        "attention.sliding_window_pattern": 3 if usual else slides,
        "hidden_activation": "reglu" if activation == "relu" else activation,
    }


def _write_gemma_window(config: Any) -> Values:
    """The file has the width of both sides. Versions of transformers derive their setting from it in two ways."""
    half = config.sliding_window
    derived = type(config)(sliding_window=2 * half, use_bidirectional_attention=True).sliding_window
    return {"attention.sliding_window": 2 * (2 * half - derived)}


_ENCODER = Rule(_read_encoder, lambda config: {"attention.causal": False})

# fmt: off
_SIZES = {
    "num_hidden_layers": "block_count", "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length", "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd", "embeddings.position_embeddings": "position_embd",
    "embeddings.LayerNorm": "token_embd_norm",
}

# RoBERTa and XLM-RoBERTa are converted without their first, unused positions, and then compute what BERT does.
BERT = Architecture(
    "bert", "bert", model_class="BertModel",
    tensors={
        **_EMBEDDINGS, "embeddings.token_type_embeddings": "token_types", "pooler.dense": "cls",
        **layer({
            "attention.self.query": "attn_q", "attention.self.key": "attn_k", "attention.self.value": "attn_v",
            "attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_output_norm",
            "intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm",
        }, model="encoder.layer.{}."),
    },
    keys=_SIZES | {"layer_norm_eps": "attention.layer_norm_epsilon"},
    defaults={"hidden_act": "gelu"}, rules=(_ENCODER, Rule(_read_bert)),
)
DISTILBERT = Architecture(
    "bert", "distilbert", model_class="DistilBertModel",
    tensors=_EMBEDDINGS | layer({
        **{f"attention.{x}_lin": f"attn_{x}" for x in "qkv"}, "attention.out_lin": "attn_output",
        "sa_layer_norm": "attn_output_norm", "ffn.lin1": "ffn_up", "ffn.lin2": "ffn_down",
        "output_layer_norm": "layer_output_norm",
    }, model="transformer.layer.{}."),
    keys={
        "n_layers": "block_count", "max_position_embeddings": "context_length", "dim": "embedding_length",
        "hidden_dim": "feed_forward_length", "n_heads": "attention.head_count",
    },
    defaults={"activation": "gelu"},
    rules=(_ENCODER, Rule(_read_distilbert, lambda config: {"attention.layer_norm_epsilon": 1e-12})),
    when=lambda header: _TOKEN_TYPES not in header.shapes,
)
MODERN_BERT = Architecture(
    "modern-bert", "modernbert", model_class="ModernBertModel",
    tensors={
        "embeddings.tok_embeddings": "token_embd", "embeddings.norm": "token_embd_norm", "final_norm": "output_norm",
        **layer({
            "attn_norm": "attn_norm", "attn.Wqkv": "attn_qkv", "attn.Wo": "attn_output",
            "mlp_norm": "ffn_norm", "mlp.Wi": "ffn_up", "mlp.Wo": "ffn_down",
        }, model="layers.{}."),
    },
    keys=_SIZES | {"norm_eps": "attention.layer_norm_epsilon"},
    rules=(_ENCODER, Rule(_read_modern_bert, _write_modern_bert), rope_by_layer_type(sliding_base=10000.0)),
)
GEMMA_EMBEDDING = variant(
    GEMMA3, "gemma-embedding", "gemma3_text", model_class="Gemma3TextModel",
    tensors={name.removeprefix("model."): stored for name, stored in GEMMA3.tensors.items()}
    | dict.fromkeys(GEMMA3.tensors),
    keys={"final_logit_softcapping": None}, defaults={"use_bidirectional_attention": True},
    rules=(
        *GEMMA3.rules,
        Rule(lambda header, values: {"query_pre_attn_scalar": values["head_dim"]}, _write_gemma_window),
    ),
    writes=lambda config: bool(config.use_bidirectional_attention),
)
# fmt: on

RECORDS = (BERT, DISTILBERT, MODERN_BERT, GEMMA_EMBEDDING)
