"""The settings of Gemma 3n and Gemma 4, whose layers differ from each other in size."""

from typing import Any

import torch

from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values
from packweight.architectures.rope import DIVISORS, STILL, read_divisors, read_stretch
from packweight.architectures.rules import FULL, expert_width, rows_of
from packweight.architectures.sizes import layer_config
from packweight.errors import PackweightError


def _of_layer(value: Any, layer: int) -> Any:
    """A key holds one value for all layers, or one for each."""
    return value[layer] if isinstance(value, list) else value


def _read_layer_inputs(header: Header, values: Values) -> Values:
    width = header.get("embedding_length_per_layer_input", 0)
    return {
        "num_kv_shared_layers": int(header.get("attention.shared_kv_layers", 0)),  # a float in early files
        "hidden_size_per_layer_input": width,
        "vocab_size_per_layer_input": header.shapes["per_layer_token_embd.weight" if width else "token_embd.weight"][0],
    }


def _write_layer_inputs(config: Any) -> Values:
    return {
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
    }


LAYER_INPUTS = Rule(_read_layer_inputs, _write_layer_inputs)

# The file states the share of activations that are dropped as a quantile of the normal distribution.
ALTUP = Rule(
    lambda header, values: {
        "altup_active_idx": header.get("altup.active_idx"),
        "altup_num_inputs": header.shapes["altup_proj.weight"][0] + 1,
        "intermediate_size": header.per_layer("feed_forward_length"),
        "laurel_rank": rows_of(header, "blk.0.laurel_l.weight"),
        "activation_sparsity_pattern": [
            round(share, 6)
            for share in torch.special.ndtr(torch.tensor(header.get("activation_sparsity_scale"))).tolist()
        ],
    },
    lambda config: {
        "feed_forward_length": list(config.intermediate_size),
        "altup.active_idx": config.altup_active_idx,
        "altup.num_inputs": config.altup_num_inputs,
        "activation_sparsity_scale": torch.special.ndtri(torch.tensor(config.activation_sparsity_pattern)).tolist(),
    },
)


def _read_sizes(header: Header, values: Values) -> Values:
    full, widths = values["layer_types"].index(FULL), header.per_layer("feed_forward_length")
    key_heads = header.per_layer("attention.head_count_kv")
    return {
        "intermediate_size": _of_layer(widths, 0),
        "use_double_wide_mlp": _of_layer(widths, header.layers - 1) != _of_layer(widths, 0),
        "head_dim": header.get("attention.key_length_swa"),
        "num_key_value_heads": _of_layer(key_heads, 0),
        "global_head_dim": header.get("attention.key_length"),
        "num_global_key_value_heads": _of_layer(key_heads, full),
        "attention_k_eq_v": not any(f"blk.{full}.{name}.weight" in header.shapes for name in ("attn_v", "attn_qkv")),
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


def _read_rope(header: Header, values: Values) -> Values:
    header.require("rope.dimension_count", values["global_head_dim"])
    header.require("rope.dimension_count_swa", values["head_dim"])
    header.require("rope.scaling.attn_factor", 1.0)
    divisors, (kind, factor) = read_divisors(header, DIVISORS, values["global_head_dim"] // 2), read_stretch(header)
    rotating = int((divisors == 1).sum())
    if kind == "yarn" or not bool((divisors[rotating:] > STILL / 2).all()):
        raise PackweightError(f"transformers' model has no YaRN, and no {DIVISORS} but one that stops the last pairs")
    full = {"rope_theta": header.get("rope.freq_base"), "partial_rotary_factor": rotating / len(divisors)}
    full |= {} if factor == 1 else {"factor": factor}
    sliding = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {FULL: {"rope_type": "proportional", **full}, "sliding_attention": sliding}}


def _write_rope(config: Any) -> Values:
    full, sliding = config.rope_parameters[FULL], config.rope_parameters["sliding_attention"]
    pairs = layer_config(config, config.num_hidden_layers - 1).head_dim // 2
    return {
        "rope.freq_base": float(full["rope_theta"]),
        "rope.freq_base_swa": float(sliding["rope_theta"]),
        "rope.scaling.factor": float(full["factor"]) if full.get("factor", 1) != 1 else None,
        DIVISORS: torch.where(torch.arange(pairs) < int(pairs * full.get("partial_rotary_factor", 1)), 1.0, STILL),
    }


PROPORTIONAL_ROPE = Rule(_read_rope, _write_rope)

# Without the key, llama.cpp caps Gemma 4's logits at 30.
LOGIT_CAP = Rule(
    lambda header, values: {}, lambda config: {"final_logit_softcapping": float(config.final_logit_softcapping or 0)}
)


def _read_experts(header: Header, values: Values) -> Values:
    if "blk.0.ffn_gate_inp.weight" not in header.shapes:
        return {}
    counts = {"num_experts": header.get("expert_count"), "top_k_experts": header.get("expert_used_count")}
    return {"enable_moe_block": True, "moe_intermediate_size": expert_width(header), **counts}


def _write_experts(config: Any) -> Values:
    if not config.enable_moe_block:
        return {}
    counts = {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
    return {"expert_feed_forward_length": config.moe_intermediate_size, **counts}


OPTIONAL_EXPERTS = Rule(_read_experts, _write_experts)
