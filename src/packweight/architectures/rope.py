"""transformers' `rope_parameters`, to and from the keys and tensors in which GGUF files hold them."""

import math
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.record import Facts, Rule, Values
from packweight.architectures.sizes import head_size
from packweight.errors import PackweightError

DIVISORS = "rope_freqs.weight"
_LONG_ROPE_DIVISORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = (DIVISORS, *_LONG_ROPE_DIVISORS.values())

_DEFAULT_BASE = 10000.0
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SCALING_KEYS = {
    "linear": {"factor": "rope.scaling.factor"},
    "yarn": {
        "factor": "rope.scaling.factor",
        _ORIGINAL_LENGTH: "rope.scaling.original_context_length",
        "attention_factor": "rope.scaling.yarn_attn_factor",
        "beta_fast": "rope.scaling.yarn_beta_fast",
        "beta_slow": "rope.scaling.yarn_beta_slow",
        "truncate": "rope.scaling.yarn_truncate",
    },
}


def _read(facts: Facts, values: Values) -> Values:
    rope = {"rope_type": "default", "rope_theta": float(facts.get("rope.freq_base", _DEFAULT_BASE))}
    rotated = facts.get("rope.dimension_count", int(values["head_dim"] * values.get("partial_rotary_factor", 1)))
    if not 0 < rotated <= values["head_dim"]:
        raise PackweightError(f"rope.dimension_count is {rotated}, but a head has {values['head_dim']} values")
    if rotated < values["head_dim"] or "partial_rotary_factor" in values:
        rope["partial_rotary_factor"] = values["partial_rotary_factor"] = rotated / values["head_dim"]
    if sections := facts.get("rope.dimension_sections", None):
        rope["mrope_section"] = sections[:3]
    return rope | _read_scaling(facts, rope["rope_theta"], rotated // 2, values["max_position_embeddings"])


def _read_scaling(facts: Facts, base: Any, pairs: int, length: int) -> Values:
    original = facts.get("rope.scaling.original_context_length", length)
    if DIVISORS in facts.tensors:
        divisors = read_divisors(facts, DIVISORS, pairs)
        # With one set of divisors for every length, LongRoPE is a stock way to state any frequencies.
        return _fit_llama3(divisors, base) or _long_rope(
            dict.fromkeys(_LONG_ROPE_DIVISORS, divisors), length, length, 1
        )
    if _LONG_ROPE_DIVISORS["long_factor"] in facts.tensors:
        sets = {key: read_divisors(facts, name, pairs) for key, name in _LONG_ROPE_DIVISORS.items()}
        return _long_rope(sets, original, length, facts.get("rope.scaling.attn_factor", 1.0))
    factor = facts.get("rope.scaling.factor", None) or facts.get("rope.scale_linear", None)
    kind = facts.get("rope.scaling.type", "linear" if factor else "none")
    if kind == "none":
        return {}
    if kind not in _SCALING_KEYS:
        raise PackweightError(f"RoPE scaling of the type {kind!r} is not known")
    stated = {name: value for name, key in _SCALING_KEYS[kind].items() if (value := facts.get(key, None)) is not None}
    return (
        {"rope_type": kind, "factor": factor or 1.0} | ({_ORIGINAL_LENGTH: original} if kind == "yarn" else {}) | stated
    )


def read_divisors(facts: Facts, name: str, pairs: int) -> Tensor:
    divisors = facts.checkpoint.read(name)
    if divisors.shape != (pairs,) or not bool((divisors > 0).all()):
        raise PackweightError(f"{name} should hold {pairs} positive numbers")
    return divisors.double()


def _long_rope(sets: dict[str, Tensor], original: int, length: int, attention_factor: float) -> Values:
    return {
        "rope_type": "longrope",
        "factor": length / original,
        "attention_factor": float(attention_factor),
        _ORIGINAL_LENGTH: original,
        **{key: divisors.tolist() for key, divisors in sets.items()},
    }


def _llama3_divisors(rope: Values, base: float, pairs: int) -> Tensor:
    turns = rope[_ORIGINAL_LENGTH] * base ** -(torch.arange(pairs, dtype=torch.float64) / pairs) / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


def _fit_llama3(divisors: Tensor, base: float) -> Values | None:
    """Llama 3's parameters, if usual ones give these divisors. The file does not state them."""
    usual = {"rope_type": "llama3", "factor": float(divisors.max()), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for original in (8192, *(1 << power for power in range(4, 21))):
        rope = usual | {_ORIGINAL_LENGTH: original}
        if torch.allclose(_llama3_divisors(rope, base, len(divisors)), divisors, rtol=1e-5):
            return rope
    return None


def _write(rope: Values, config: Any) -> Values:
    kind = rope.get("rope_type", "default")
    rotated = int(head_size(config) * rope.get("partial_rotary_factor", 1.0))
    keys: Values = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if kind == "llama3":
        keys[DIVISORS] = _llama3_divisors(rope, rope["rope_theta"], rotated // 2).float()
    elif kind == "longrope":
        keys |= _write_long_rope(rope, config)
    elif kind in _SCALING_KEYS:
        keys["rope.scaling.type"] = kind
        for name, key in _SCALING_KEYS[kind].items():
            if rope.get(name) is not None:
                keys[key] = rope[name] if name in (_ORIGINAL_LENGTH, "truncate") else float(rope[name])
    elif kind != "default":
        raise PackweightError(f"GGUF cannot state RoPE scaling of the type {kind!r}")
    return keys


def _write_long_rope(rope: Values, config: Any) -> Values:
    original = rope[_ORIGINAL_LENGTH]
    factor = max(rope.get("factor") or config.max_position_embeddings / original, 1)
    attention_factor = rope.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(original))
    sets = {name: torch.tensor(rope[key], dtype=torch.float32) for key, name in _LONG_ROPE_DIVISORS.items()}
    if config.model_type != "phi3" and attention_factor == 1 and rope["short_factor"] == rope["long_factor"]:
        return {DIVISORS: sets[_LONG_ROPE_DIVISORS["long_factor"]]}
    return {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": attention_factor, **sets}


def _read_by_layer_type(facts: Facts, values: Values, sliding_base: float | None) -> Values:
    full = _read(facts, values)
    base = facts.get("rope.freq_base_swa", sliding_base or full["rope_theta"])
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": base}}
    }


def _write_by_layer_type(config: Any) -> Values:
    sliding_base = float(config.rope_parameters["sliding_attention"]["rope_theta"])
    return _write(config.rope_parameters["full_attention"], config) | {"rope.freq_base_swa": sliding_base}


def rope_by_layer_type(sliding_base: float | None = None) -> Rule:
    """Sliding layers have a base of their own, by default `sliding_base` or else the others', and no scaling."""
    return Rule(lambda facts, values: _read_by_layer_type(facts, values, sliding_base), _write_by_layer_type)


ROPE = Rule(
    lambda facts, values: {"rope_parameters": _read(facts, values)},
    lambda config: _write(config.rope_parameters, config),
)
