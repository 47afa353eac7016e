"""Config values that a GGUF file implies, or states in another form than transformers does."""

from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values
from packweight.architectures.sizes import head_size
from packweight.errors import PackweightError

_SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_USUAL_MROPE_SECTIONS = (11, 11, 10)
_OLMO_EPSILON = 1e-5  # OLMo's norm has no parameters, and this is no part of the config


def _read_heads(header: Header, values: Values) -> Values:
    heads = values["num_attention_heads"]
    listed = header.per_layer("attention.head_count_kv", heads)
    has_attention = not isinstance(listed, list) or any(listed)
    key_heads = header.get("attention.head_count_kv", heads) if has_attention else heads
    if heads < 1 or key_heads < 1 or heads % key_heads:
        raise PackweightError(f"{heads} attention heads cannot share {key_heads} key heads")
    return {
        "num_key_value_heads": key_heads,
        "head_dim": header.get("attention.key_length", values["hidden_size"] // heads),
    }


def _write_heads(config: Any) -> Values:
    size = head_size(config)
    return {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
    }


def _read_biases(header: Header, values: Values) -> Values:
    present = {name.split(".")[-2] for name in header.shapes if name.endswith(".bias")}
    attention = bool(present & {"attn_q", "attn_qkv"})
    return {"attention_bias": attention} | ({"mlp_bias": True} if "ffn_down" in present else {})


HEADS = Rule(_read_heads, _write_heads)
BIASES = Rule(_read_biases)
QKV_BIAS = Rule(lambda header, values: {"qkv_bias": _read_biases(header, values)["attention_bias"]})
QK_NORM = Rule(lambda header, values: {"use_qk_norm": "blk.0.attn_q_norm.weight" in header.shapes})
# For the configs that assume one by default.
DRAFT_LAYERS = Rule(lambda header, values: {"num_nextn_predict_layers": header.get("nextn_predict_layers", 0)})


def layers_without_keys(kind: str) -> Rule:
    """A hybrid model's layers of this kind, which have no attention, are those with 0 key heads."""

    def read(header: Header, values: Values) -> Values:
        return {"layer_types": [FULL if heads else kind for heads in header.of_each_layer("attention.head_count_kv")]}

    def write(config: Any) -> Values:
        heads = config.num_key_value_heads
        return {"attention.head_count_kv": [0 if each == kind else heads for each in config.layer_types]}

    return Rule(read, write)


def fractional_rope(fraction: float) -> Rule:
    """For model types that can rotate part of a head: the part to assume where the file does not say."""
    return Rule(lambda header, values: {"partial_rotary_factor": fraction})


def all_but_every(period: int, layers: int) -> list[bool]:
    """False for the last layer of each period."""
    return [not period or (layer + 1) % period != 0 for layer in range(layers)]


def sliding_window(period: int, default: int = 0, stated: bool = False) -> Rule:
    """All layers slide but the last of each period. The pattern is written if it is another, or `stated`."""

    def read(header: Header, values: Values) -> Values:
        layers, window = values["num_hidden_layers"], header.get("attention.sliding_window", default)
        if not window:
            return {"layer_types": [FULL] * layers}
        pattern = header.get("attention.sliding_window_pattern", period)
        slides = pattern[:layers] if isinstance(pattern, list) else all_but_every(pattern, layers)
        return {"sliding_window": window, "layer_types": [_SLIDING if slide else FULL for slide in slides]}

    def write(config: Any) -> Values:
        slides = [kind == _SLIDING for kind in config.layer_types]
        usual = not stated and slides == all_but_every(period, len(slides))
        pattern = {} if usual else {"attention.sliding_window_pattern": slides}
        return {"attention.sliding_window": config.sliding_window if any(slides) else 0, **pattern}

    return Rule(read, write)


def query_scale(layers_of_27b: int) -> Rule:
    """Gemma scales queries by the head's size, except in its 27B models, which llama.cpp knows by their depth."""

    def read(header: Header, values: Values) -> Values:
        width = values["hidden_size"] // values["num_attention_heads"]
        return {"query_pre_attn_scalar": width if values["num_hidden_layers"] == layers_of_27b else values["head_dim"]}

    return Rule(read)


# A scale of 0 stands for the usual one.
ATTENTION_SCALE = Rule(
    lambda header, values: {"attention_multiplier": header.get("attention.scale", 0) or values["head_dim"] ** -0.5},
    lambda config: {"attention.scale": float(config.attention_multiplier)},
)

# Early MiniCPM files state no multipliers. These are the first models'.
MINICPM_SCALES = Rule(
    lambda header, values: {
        "embedding_multiplier": header.get("embedding_scale", 12.0),
        "residual_multiplier": header.get("residual_scale", 1.4 / values["num_hidden_layers"] ** 0.5),
        "logits_scaling": header.get("logit_scale", values["hidden_size"] / 256),
    }
)

# PyTorch's fused attention cannot cap logits, and not every version of transformers avoids it unasked.
SOFTCAP = Rule(lambda header, values: {"attn_implementation": "eager"})

PHI3_LENGTHS = Rule(
    lambda header, values: {
        "original_max_position_embeddings": header.get(
            "rope.scaling.original_context_length", values["max_position_embeddings"]
        ),
        "sliding_window": header.get("attention.sliding_window", 0) or None,
    },
    lambda config: {
        "rope.scaling.original_context_length": config.original_max_position_embeddings,
        "attention.sliding_window": config.sliding_window or 0,
    },
)

LAYERS_WITHOUT_ROPE = Rule(
    lambda header, values: {
        "no_rope_layers": [
            *map(int, header.get("attention.rope_pattern", all_but_every(4, values["num_hidden_layers"])))
        ]
    },
    lambda config: {"attention.rope_pattern": [*map(bool, config.no_rope_layers)]},
)

GPT2_WIDTH = Rule(
    lambda header, values: {"n_inner": None if (n := header.get("feed_forward_length")) == 4 * values["n_embd"] else n},
    lambda config: {"feed_forward_length": config.n_inner or 4 * config.n_embd},
)


def _read_olmo_epsilon(header: Header, values: Values) -> Values:
    header.require("attention.layer_norm_epsilon", _OLMO_EPSILON)
    return {}


OLMO_EPSILON = Rule(_read_olmo_epsilon, lambda config: {"attention.layer_norm_epsilon": _OLMO_EPSILON})


def rows_of(header: Header, *endings: str) -> int:
    """The rows of the first tensor whose name has one of these endings."""
    for name, shape in header.shapes.items():
        if name.endswith(endings):
            return shape[-2] // (2 if "gate_up" in name else 1)
    raise PackweightError(f"the tensor {endings[0]} is missing")


def expert_width(header: Header) -> int:
    """Early files do not state it, so it is taken from the tensors."""
    header.get("expert_feed_forward_length", None)  # refuses widths that differ between layers
    return rows_of(header, "ffn_up_exps.weight", "ffn_gate_up_exps.weight")


EXPERT_WIDTH = Rule(
    lambda header, values: {"moe_intermediate_size": expert_width(header)},
    lambda config: {"expert_feed_forward_length": config.moe_intermediate_size},
)
SHARED_EXPERT_WIDTH = Rule(
    lambda header, values: {"shared_expert_intermediate_size": rows_of(header, "ffn_up_shexp.weight")},
    lambda config: {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size},
)

# The released models do not round the limits of YaRN's ramp, and their files predate the key that says so.
GPT_OSS_SETTINGS = Rule(
    lambda header, values: (
        {"rope_parameters": {"truncate": False} | rope}
        if (rope := values["rope_parameters"])["rope_type"] == "yarn"
        else {}
    ),
    lambda config: {
        "expert_feed_forward_length": config.intermediate_size,
        "rope.scaling.yarn_truncate": config.rope_parameters.get("truncate", True),
    },
)


def _read_linear_attention(header: Header, values: Values) -> Values:
    layers = values["num_hidden_layers"]
    linear = all_but_every(header.get("full_attention_interval", 4), layers)
    key_heads = header.per_layer("attention.head_count_kv", None)
    if isinstance(key_heads, list) and 0 in key_heads:  # Ollama's way to say it
        linear = [not count for count in key_heads]
    linear = header.get("attention.recurrent_layers", linear)
    if values["linear_num_key_heads"] != values["linear_num_value_heads"]:
        header.require("ssm.v_head_reordered", True)
    return {
        "layer_types": [LINEAR if is_linear else FULL for is_linear in linear[:layers]],
        "linear_value_head_dim": header.get("ssm.inner_size") // values["linear_num_value_heads"],
    }


def _rotating_sections(config: Any) -> list[int]:
    """For text all sections are alike, except that llama.cpp does not rotate the pairs that uneven ones leave over."""
    sections = list(config.rope_parameters.get("mrope_section", _USUAL_MROPE_SECTIONS))[:3]
    covered = len(sections) == 3 and all(pair < 3 * sections[pair % 3] for pair in range(sum(sections)))
    return [*(sections if covered else _USUAL_MROPE_SECTIONS), 0]


def _write_linear_attention(config: Any) -> Values:
    linear = [kind == LINEAR for kind in config.layer_types]
    return {
        "attention.recurrent_layers": linear,
        "full_attention_interval": [*linear, False].index(False) + 1,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
    }


LINEAR_ATTENTION = Rule(_read_linear_attention, _write_linear_attention)
INTERLEAVED_SECTIONS = Rule(
    lambda header, values: {}, lambda config: {"rope.dimension_sections": _rotating_sections(config)}
)


def _read_t5(header: Header, values: Values) -> Values:
    gated = "enc.blk.0.ffn_gate.weight" in header.shapes
    return {"feed_forward_proj": "gated-gelu" if gated else "relu", "n_positions": header.get("context_length", 512)}


def _write_t5(config: Any) -> Values:
    return {
        "context_length": getattr(config, "n_positions", 512),
        "attention.value_length": config.d_kv,
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
    }


T5_SETTINGS = Rule(_read_t5, _write_t5)
