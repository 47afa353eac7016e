"""Config values that a GGUF file implies, or states in another form than transformers does."""

from typing import Any

from packweight.architectures.record import Facts, Rule, Values
from packweight.architectures.sizes import head_size
from packweight.errors import PackweightError

_SLIDING, FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_USUAL_MROPE_SECTIONS = (11, 11, 10)


def _read_heads(facts: Facts, values: Values) -> Values:
    heads = values["num_attention_heads"]
    key_heads = facts.get("attention.head_count_kv", heads)
    if heads < 1 or key_heads < 1 or heads % key_heads:
        raise PackweightError(f"{heads} attention heads cannot share {key_heads} key heads")
    return {
        "num_key_value_heads": key_heads,
        "head_dim": facts.get("attention.key_length", values["hidden_size"] // heads),
    }


def _write_heads(config: Any) -> Values:
    size = head_size(config)
    return {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
    }


def _read_biases(facts: Facts, values: Values) -> Values:
    present = {name.split(".")[-2] for name in facts.tensors if name.endswith(".bias")}
    attention = bool(present & {"attn_q", "attn_qkv"})
    return {"attention_bias": attention} | ({"mlp_bias": True} if "ffn_down" in present else {})


HEADS = Rule(_read_heads, _write_heads)
BIASES = Rule(_read_biases)


def fractional_rope(fraction: float) -> Rule:
    """For model types that can rotate part of a head: the part to assume where the file does not say."""
    return Rule(lambda facts, values: {"partial_rotary_factor": fraction})


def _every(period: int, layers: int) -> list[bool]:
    """False for the last layer of each period."""
    return [(layer + 1) % period != 0 for layer in range(layers)]


def sliding_window(period: int, default: int = 0, stated: bool = False) -> Rule:
    """All layers slide but the last of each period. Only where the pattern is `stated` does llama.cpp allow another."""

    def read(facts: Facts, values: Values) -> Values:
        layers, window = values["num_hidden_layers"], facts.get("attention.sliding_window", default)
        if not window:
            return {"layer_types": [FULL] * layers}
        pattern = facts.get("attention.sliding_window_pattern", period)
        slides = pattern if isinstance(pattern, list) else _every(pattern, layers)
        return {"sliding_window": window, "layer_types": [_SLIDING if slide else FULL for slide in slides]}

    def write(config: Any) -> Values:
        slides = [kind == _SLIDING for kind in config.layer_types]
        if not stated and slides != _every(period, len(slides)):
            raise PackweightError(f"in GGUF, all layers of this architecture slide but the last of every {period}")
        pattern = {"attention.sliding_window_pattern": slides} if stated else {}
        return {"attention.sliding_window": config.sliding_window, **pattern}

    return Rule(read, write)


def query_scale(layers_of_27b: int) -> Rule:
    """Gemma scales queries by the head's size, except in its 27B models, which llama.cpp knows by their depth."""

    def scalar(layers: int, hidden: int, heads: int, head: int) -> int:
        return hidden // heads if layers == layers_of_27b else head

    def read(facts: Facts, values: Values) -> Values:
        sizes = (values[name] for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
        return {"query_pre_attn_scalar": scalar(*sizes)}

    def write(config: Any) -> Values:
        implied = scalar(config.num_hidden_layers, config.hidden_size, config.num_attention_heads, config.head_dim)
        if config.query_pre_attn_scalar != implied:
            raise PackweightError(f"GGUF cannot state a query_pre_attn_scalar other than {implied} for this model")
        return {}

    return Rule(read, write)


# A scale of 0 stands for the usual one.
ATTENTION_SCALE = Rule(
    lambda facts, values: {"attention_multiplier": facts.get("attention.scale", 0) or values["head_dim"] ** -0.5},
    lambda config: {"attention.scale": float(config.attention_multiplier)},
)

# Early MiniCPM files state no multipliers. These are the first models'.
MINICPM_SCALES = Rule(
    lambda facts, values: {
        "embedding_multiplier": facts.get("embedding_scale", 12.0),
        "residual_multiplier": facts.get("residual_scale", 1.4 / values["num_hidden_layers"] ** 0.5),
        "logits_scaling": facts.get("logit_scale", values["hidden_size"] / 256),
    }
)

# PyTorch's fused attention cannot cap logits, and not every version of transformers avoids it unasked.
SOFTCAP = Rule(lambda facts, values: {"attn_implementation": "eager"})

PHI3_LENGTHS = Rule(
    lambda facts, values: {
        "original_max_position_embeddings": facts.get(
            "rope.scaling.original_context_length", values["max_position_embeddings"]
        ),
        "sliding_window": facts.get("attention.sliding_window", 0) or None,
    },
    lambda config: {
        "rope.scaling.original_context_length": config.original_max_position_embeddings,
        "attention.sliding_window": config.sliding_window or 0,
    },
)

LAYERS_WITHOUT_ROPE = Rule(
    lambda facts, values: {
        "no_rope_layers": [*map(int, facts.get("attention.rope_pattern", _every(4, values["num_hidden_layers"])))]
    },
    lambda config: {"attention.rope_pattern": [*map(bool, config.no_rope_layers)]},
)

GPT2_WIDTH = Rule(
    lambda facts, values: {"n_inner": None if (n := facts.get("feed_forward_length")) == 4 * values["n_embd"] else n},
    lambda config: {"feed_forward_length": config.n_inner or 4 * config.n_embd},
)

# OLMo's norm has no parameters, and its epsilon is no part of the config.
OLMO_EPSILON = Rule(lambda facts, values: {}, lambda config: {"attention.layer_norm_epsilon": 1e-5})


def rows_of(facts: Facts, *names: str) -> int:
    for name in names:
        if name in facts.tensors:
            return facts.tensors[name].shape[-2] // (2 if "gate_up" in name else 1)
    raise PackweightError(f"the tensor {names[0]} is missing")


def expert_width(facts: Facts) -> int:
    """Early files do not state it, so it is taken from the tensors."""
    return rows_of(facts, "blk.0.ffn_up_exps.weight", "blk.0.ffn_gate_up_exps.weight")


EXPERT_WIDTH = Rule(
    lambda facts, values: {"moe_intermediate_size": expert_width(facts)},
    lambda config: {"expert_feed_forward_length": config.moe_intermediate_size},
)
SHARED_EXPERT_WIDTH = Rule(
    lambda facts, values: {"shared_expert_intermediate_size": rows_of(facts, "blk.0.ffn_up_shexp.weight")},
    lambda config: {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size},
)

# The released models do not round the limits of YaRN's ramp, and their files predate the key that says so.
GPT_OSS_SETTINGS = Rule(
    lambda facts, values: (
        {"rope_parameters": {"truncate": False} | rope}
        if (rope := values["rope_parameters"])["rope_type"] == "yarn"
        else {}
    ),
    lambda config: {
        "expert_feed_forward_length": config.intermediate_size,
        "rope.scaling.yarn_truncate": config.rope_parameters.get("truncate", True),
    },
)


def _read_linear_attention(facts: Facts, values: Values) -> Values:
    layers = values["num_hidden_layers"]
    linear = facts.get("attention.recurrent_layers", _every(facts.get("full_attention_interval", 4), layers))
    return {
        "layer_types": [_LINEAR if is_linear else FULL for is_linear in linear[:layers]],
        "linear_value_head_dim": facts.get("ssm.inner_size") // values["linear_num_value_heads"],
    }


def _write_linear_attention(config: Any) -> Values:
    linear = [kind == _LINEAR for kind in config.layer_types]
    return {
        "attention.recurrent_layers": linear,
        "full_attention_interval": [*linear, False].index(False) + 1,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "rope.dimension_sections": [*config.rope_parameters.get("mrope_section", _USUAL_MROPE_SECTIONS), 0][:4],
    }


LINEAR_ATTENTION = Rule(_read_linear_attention, _write_linear_attention)


def _read_t5(facts: Facts, values: Values) -> Values:
    gated = "enc.blk.0.ffn_gate.weight" in facts.tensors
    return {"feed_forward_proj": "gated-gelu" if gated else "relu", "n_positions": facts.get("context_length", 512)}


def _write_t5(config: Any) -> Values:
    if config.feed_forward_proj not in ("gated-gelu", "relu"):
        raise PackweightError(f"GGUF cannot state feed_forward_proj={config.feed_forward_proj!r}")
    return {
        "context_length": getattr(config, "n_positions", 512),
        "attention.value_length": config.d_kv,
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
    }


T5_SETTINGS = Rule(_read_t5, _write_t5)
