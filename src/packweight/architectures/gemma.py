"""The settings of Gemma 3n and Gemma 4, whose layers differ from each other in size."""

from typing import Any

import torch

from packweight.architectures.record import Facts, Rule, Values
from packweight.architectures.rope import DIVISORS, read_divisors
from packweight.architectures.rules import FULL, expert_width, rows_of
from packweight.architectures.sizes import layer_config
from packweight.errors import PackweightError

# The divisor that stops a pair from rotating.
_STILL = 1e30


def _of_layer(value: Any, layer: int) -> Any:
    """A key holds one value for all layers, or one for each."""
    return value[layer] if isinstance(value, list) else value


def _read_layer_inputs(facts: Facts, values: Values) -> Values:
    width = facts.get("embedding_length_per_layer_input", 0)
    return {
        "num_kv_shared_layers": int(facts.get("attention.shared_kv_layers", 0)),  # a float in early files
        "hidden_size_per_layer_input": width,
        "vocab_size_per_layer_input": rows_of(facts, "per_layer_token_embd.weight" if width else "token_embd.weight"),
    }


def _write_layer_inputs(config: Any) -> Values:
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        raise PackweightError("in GGUF, the embedding for each layer covers the whole vocabulary; save to a folder")
    return {
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
    }


LAYER_INPUTS = Rule(_read_layer_inputs, _write_layer_inputs)

# The file states the share of activations that are dropped as a quantile of the normal distribution.
ALTUP = Rule(
    lambda facts, values: {
        "altup_active_idx": facts.get("altup.active_idx"),
        "altup_num_inputs": len(facts.checkpoint.read("altup_proj.weight")) + 1,
        "laurel_rank": rows_of(facts, "blk.0.laurel_l.weight"),
        "activation_sparsity_pattern": [
            round(share, 6)
            for share in torch.special.ndtr(torch.tensor(facts.get("activation_sparsity_scale"))).tolist()
        ],
    },
    lambda config: {
        "altup.active_idx": config.altup_active_idx,
        "altup.num_inputs": config.altup_num_inputs,
        "activation_sparsity_scale": torch.special.ndtri(torch.tensor(config.activation_sparsity_pattern)).tolist(),
    },
)


def _read_sizes(facts: Facts, values: Values) -> Values:
    full, widths = values["layer_types"].index(FULL), facts.get("feed_forward_length")
    key_heads = facts.get("attention.head_count_kv")
    return {
        "intermediate_size": _of_layer(widths, 0),
        "use_double_wide_mlp": _of_layer(widths, -1) != _of_layer(widths, 0),
        "head_dim": facts.get("attention.key_length_swa"),
        "num_key_value_heads": _of_layer(key_heads, 0),
        "global_head_dim": facts.get("attention.key_length"),
        "num_global_key_value_heads": _of_layer(key_heads, full),
        "attention_k_eq_v": not any(f"blk.{full}.{name}.weight" in facts.tensors for name in ("attn_v", "attn_qkv")),
    }


def _write_sizes(config: Any) -> Values:
    layers = [layer_config(config, layer) for layer in range(config.num_hidden_layers)]
    sliding, full = layers[0].head_dim, layers[-1].head_dim
    doubled = config.num_kv_shared_layers * config.use_double_wide_mlp
    widths = [config.intermediate_size] * (len(layers) - doubled) + [2 * config.intermediate_size] * doubled
    key_heads = [layer.num_key_value_heads for layer in layers]
    return {
        "feed_forward_length": widths if doubled else widths[0],
        "attention.head_count_kv": key_heads if len(set(key_heads)) > 1 else key_heads[0],
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), full),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), sliding
        ),
    }


SIZES_BY_LAYER = Rule(_read_sizes, _write_sizes)


def _read_rope(facts: Facts, values: Values) -> Values:
    rotating = read_divisors(facts, DIVISORS, values["global_head_dim"] // 2) == 1
    full = {"rope_theta": facts.get("rope.freq_base"), "partial_rotary_factor": float(rotating.double().mean())}
    sliding = {"rope_type": "default", "rope_theta": facts.get("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {FULL: {"rope_type": "proportional", **full}, "sliding_attention": sliding}}


def _write_rope(config: Any) -> Values:
    full, sliding = config.rope_parameters[FULL], config.rope_parameters["sliding_attention"]
    if (full["rope_type"], full.get("factor", 1), sliding["rope_type"]) != ("proportional", 1, "default"):
        raise PackweightError("a gemma4 GGUF file cannot state these rope_parameters; save to a folder")
    pairs = layer_config(config, config.num_hidden_layers - 1).head_dim // 2
    return {
        "rope.freq_base": float(full["rope_theta"]),
        "rope.freq_base_swa": float(sliding["rope_theta"]),
        DIVISORS: torch.where(torch.arange(pairs) < int(pairs * full.get("partial_rotary_factor", 1)), 1.0, _STILL),
    }


PROPORTIONAL_ROPE = Rule(_read_rope, _write_rope)


def _read_experts(facts: Facts, values: Values) -> Values:
    if "blk.0.ffn_gate_inp.weight" not in facts.tensors:
        return {}
    counts = {"num_experts": facts.get("expert_count"), "top_k_experts": facts.get("expert_used_count")}
    return {"enable_moe_block": True, "moe_intermediate_size": expert_width(facts), **counts}


def _write_experts(config: Any) -> Values:
    if not config.enable_moe_block:
        return {}
    counts = {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
    return {"expert_feed_forward_length": config.moe_intermediate_size, **counts}


OPTIONAL_EXPERTS = Rule(_read_experts, _write_experts)
