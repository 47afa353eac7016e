"""transformers' `rope_parameters`, to and from the keys and tensors in which GGUF files hold them."""

import math
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.record import Rule, Values
from packweight.architectures.sizes import head_size
from packweight.errors import PackweightError

DIVISORS = "rope_freqs.weight"
_LONG_ROPE_DIVISORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = (DIVISORS, *_LONG_ROPE_DIVISORS.values())

# The divisor that stops a pair from rotating.
STILL = 1e30

_DEFAULT_BASE = 10000.0
_MOST_PAIRS = 1 << 16
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FACTOR, _SCALE = "rope.scaling.factor", "rope.scaling.attn_factor"
_STRENGTH, _TEMPERATURE = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"
_YARN_KEYS = {name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")}


def _read(header: Header, values: Values) -> Values:
    rope = {"rope_type": "default", "rope_theta": float(header.get("rope.freq_base", _DEFAULT_BASE))}
    rotated = header.get("rope.dimension_count", int(values["head_dim"] * values.get("partial_rotary_factor", 1)))
    if not 0 < rotated <= values["head_dim"]:
        raise PackweightError(f"rope.dimension_count is {rotated}, but a head has {values['head_dim']} values")
    if rotated < values["head_dim"] or "partial_rotary_factor" in values:
        rope["partial_rotary_factor"] = values["partial_rotary_factor"] = rotated / values["head_dim"]
    header.require("rope.dimension_count_swa", rotated)
    scaling = _read_scaling(header, rope["rope_theta"], rotated // 2, values["max_position_embeddings"])
    return rope | read_sections(header) | scaling


def read_sections(header: Header) -> Values:
    """M-RoPE's sections. For text they matter only in that GLM's files then order Q and K differently."""
    sections = header.get("rope.dimension_sections", [0, 0])
    if any(sections[3:]):
        raise PackweightError(f"rope.dimension_sections is {sections!s:.80}, but transformers' model has only three")
    return {"mrope_section": sections[:3]} if all(sections[:2]) else {}


def read_stretch(header: Header) -> tuple[str, float]:
    """The type of scaling, and the factor by which it divides positions."""
    kind = header.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise PackweightError(f"RoPE scaling of the type {kind!r} is not known")
    factor = header.get(_FACTOR, None) or header.get("rope.scale_linear", None)
    return kind, factor if factor and kind != "none" else 1.0


def _read_scaling(header: Header, base: Any, pairs: int, length: int) -> Values:
    original = header.get("rope.scaling.original_context_length", 0) or length
    (kind, factor), scale = read_stretch(header), header.get(_SCALE, 1.0)
    has_divisors = any(name in header.shapes for name in ROPE_TENSORS)
    if kind == "yarn" and not has_divisors:
        return _read_yarn(header, factor, original)
    if kind == "yarn" and factor != 1:
        raise PackweightError("transformers' model cannot have both YaRN and a tensor of RoPE divisors")
    if DIVISORS in header.shapes:
        divisors = read_divisors(header, DIVISORS, pairs) * factor
        return (_fit_llama3(divisors, base) if scale == 1 else None) or _fixed(divisors, length, scale)
    if has_divisors:
        sets = {key: read_divisors(header, name, pairs) * factor for key, name in _LONG_ROPE_DIVISORS.items()}
        return _long_rope(sets, original, length, scale)
    if scale != 1:
        return _fixed(_uniform(factor, pairs), length, scale)
    return {} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _read_yarn(header: Header, factor: float, original: int) -> Values:
    rope = {"rope_type": "yarn", "factor": factor, _ORIGINAL_LENGTH: original}
    rope |= {name: header.get(key) for name, key in _YARN_KEYS.items() if key in header.keys}
    # Our first files put transformers' attention_factor here. In all others, llama.cpp ignores the key.
    if "rope.scaling.yarn_attn_factor" in header.own_keys and _SCALE not in header.keys:
        rope["attention_factor"] = header.get("rope.scaling.yarn_attn_factor")
    elif header.get(_SCALE, 1) != 1:
        rope["attention_factor"] = _yarn_scale(factor) * header.get(_SCALE)
    return rope


def _yarn_scale(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _uniform(divisor: float, pairs: int) -> Tensor:
    if pairs > _MOST_PAIRS:
        raise PackweightError(f"it declares heads of {2 * pairs} values")
    return torch.full((pairs,), float(divisor), dtype=torch.float64)


def _fixed(divisors: Tensor, length: int, scale: float) -> Values:
    """With one set of divisors for every length, LongRoPE is a stock way to state any frequencies and scale."""
    return _long_rope(dict.fromkeys(_LONG_ROPE_DIVISORS, divisors), length, length, scale)


def read_divisors(header: Header, name: str, pairs: int) -> Tensor:
    divisors = header.read(name)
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
    elif kind == "yarn":
        keys |= _write_yarn(rope, config)
    elif kind == "linear":
        keys |= {"rope.scaling.type": kind, _FACTOR: float(rope["factor"])}
    elif kind != "default":
        raise PackweightError(f"its rope_parameters have the type {kind!r}")
    return keys


def _yarn_factors(rope: Values, config: Any) -> tuple[float, float | None]:
    """The divisor of the positions, and the scale of the cosines and sines unless it is the usual one."""
    factor = float(rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL_LENGTH])
    scale = rope.get("attention_factor")
    if scale is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = _yarn_scale(factor, rope["mscale"]) / _yarn_scale(factor, rope["mscale_all_dim"])
    return factor, scale


def _write_yarn(rope: Values, config: Any) -> Values:
    factor, scale = _yarn_factors(rope, config)
    return {
        "rope.scaling.type": "yarn",
        _FACTOR: factor,
        "rope.scaling.original_context_length": rope[_ORIGINAL_LENGTH],
        # llama.cpp multiplies this by YaRN's usual scale.
        _SCALE: None if scale is None else scale / _yarn_scale(factor),
        **{key: float(rope[name]) for name, key in _YARN_KEYS.items() if name != "truncate" and rope.get(name)},
        _YARN_KEYS["truncate"]: rope.get("truncate"),
    }


def _write_long_rope(rope: Values, config: Any) -> Values:
    original = rope[_ORIGINAL_LENGTH]
    factor = max(rope.get("factor") or config.max_position_embeddings / original, 1)
    attention_factor = rope.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(original))
    sets = {name: torch.tensor(rope[key], dtype=torch.float32) for key, name in _LONG_ROPE_DIVISORS.items()}
    keys = {"rope.scaling.original_context_length": original, _SCALE: float(attention_factor), **sets}
    if config.model_type == "phi3":
        return keys
    if rope["short_factor"] != rope["long_factor"]:
        return keys | {"rope.scaling.type": "longrope"}
    scale = {} if attention_factor == 1 else {_SCALE: float(attention_factor)}
    if len(set(rope["long_factor"])) == 1 and rope["long_factor"][0] < STILL:  # every architecture has keys for this
        return scale | {"rope.scaling.type": "linear", _FACTOR: float(rope["long_factor"][0])}
    return scale | {DIVISORS: sets[_LONG_ROPE_DIVISORS["long_factor"]]}


def _read_by_layer_type(header: Header, values: Values, sliding_base: float | None) -> Values:
    full = _read(header, values)
    base = header.get("rope.freq_base_swa", sliding_base or full["rope_theta"])
    sliding = {"rope_type": "default", "rope_theta": base}
    if (
        sliding_base
        and (scale := header.get(_SCALE, 1)) != 1
        and _LONG_ROPE_DIVISORS["long_factor"] not in header.shapes
    ):
        sliding |= _fixed(_uniform(1, values["head_dim"] // 2), values["max_position_embeddings"], scale)
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _write_by_layer_type(config: Any) -> Values:
    sliding_base = float(config.rope_parameters["sliding_attention"]["rope_theta"])
    return _write(config.rope_parameters["full_attention"], config) | {"rope.freq_base_swa": sliding_base}


def rope_by_layer_type(sliding_base: float | None = None) -> Rule:
    """Sliding layers have a base of their own, and positions that are not scaled.

    With a default `sliding_base` (Gemma), attn_factor reaches them too. Without (OLMo), the default is the others'.
    """
    return Rule(lambda header, values: _read_by_layer_type(header, values, sliding_base), _write_by_layer_type)


def _read_for_all_layers(header: Header, values: Values) -> Values:
    rope = _read(header, values)
    header.require("rope.freq_base_swa", rope["rope_theta"])
    return {"rope_parameters": rope}


def _read_switch(header: Header, values: Values) -> Values:
    if header.get("rope.scaling.finetuned", True):
        return {}
    still = _fixed(_uniform(STILL, values["head_dim"] // 2), values["max_position_embeddings"], 1)
    return {"rope_parameters": {"rope_theta": _DEFAULT_BASE, **still}}


def _write_sections(config: Any) -> Values:
    sections = config.rope_parameters.get("mrope_section")
    return {"rope.dimension_sections": sections and [*sections, 0][:4]}


def _read_latent_yarn(header: Header, values: Values) -> Values:
    header.require(_SCALE, 1.0)  # llama.cpp would apply it to the values without RoPE too
    rope, strength = values["rope_parameters"], round(10 * header.get(_STRENGTH, 0.0), 6)
    if rope["rope_type"] != "yarn" or not strength:
        return {}
    return {"rope_parameters": rope | {"mscale": strength, "mscale_all_dim": strength}}


def _write_strength(config: Any, unit: float, numerator: float | None = None) -> Values:
    """llama.cpp then divides YaRN's scale at `numerator` by that at the strength. None: they cancel."""
    rope = config.rope_parameters
    if rope["rope_type"] != "yarn" or not (strength := rope.get("mscale_all_dim")):
        return {}
    factor, scale = _yarn_factors(rope, config)
    rest = (scale or _yarn_scale(factor)) * _yarn_scale(factor, strength) / _yarn_scale(factor, numerator or strength)
    return {_STRENGTH: unit * strength, _SCALE: None if math.isclose(rest, 1) else rest}


def _read_ministral(header: Header, values: Values) -> Values:
    rope = dict(values["rope_parameters"])
    if rope["rope_type"] == "yarn" and (strength := header.get(_STRENGTH, 0)):
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
        if "attention_factor" in rope:
            rope["attention_factor"] /= _yarn_scale(rope["factor"], strength)
    if _TEMPERATURE in header.keys:
        length = header.get("rope.scaling.original_context_length", 0) or values["max_position_embeddings"]
        if rope.setdefault(_ORIGINAL_LENGTH, length) != length:
            raise PackweightError(f"transformers' model has one {_ORIGINAL_LENGTH} for RoPE and for {_TEMPERATURE}")
        rope["llama_4_scaling_beta"] = header.get(_TEMPERATURE)
    return {"rope_parameters": rope}


def _write_ministral(config: Any) -> Values:
    rope, keys = config.rope_parameters, _write_strength(config, 1.0, numerator=1.0)
    if (beta := rope.get("llama_4_scaling_beta")) is None:
        return keys
    return keys | {_TEMPERATURE: float(beta), "rope.scaling.original_context_length": rope[_ORIGINAL_LENGTH]}


def _ntk_base(base: float, alpha: float, size: int) -> float:
    return base * alpha ** (size / (size - 2))


def _read_ntk(header: Header, values: Values) -> Values:
    if alpha := header.get("rope.scaling.alpha", 0):
        base = _ntk_base(header.get("rope.freq_base", _DEFAULT_BASE), alpha, values["head_dim"])
        header = header.with_keys({"rope.freq_base": base})
    return _read_for_all_layers(header, values)


def _write_ntk(config: Any) -> Values:
    rope = config.rope_parameters
    if rope["rope_type"] == "dynamic" and rope.get("alpha"):
        rope = {"rope_theta": _ntk_base(rope["rope_theta"], rope["alpha"], head_size(config))}
    return _write(rope, config)


ROPE = Rule(_read_for_all_layers, lambda config: _write(config.rope_parameters, config))
# Granite's files use rope.scaling.finetuned to say whether there is any RoPE.
OPTIONAL_ROPE = Rule(_read_switch)
# These two follow ROPE. DeepSeek's YaRN scales all attention logits, and its files state a tenth of the strength.
LATENT_YARN = Rule(_read_latent_yarn, lambda config: _write_strength(config, 0.1))
# Ministral 3 also scales its queries by their position.
MINISTRAL_YARN = Rule(_read_ministral, _write_ministral)
# Hunyuan's "dynamic" RoPE is only another base.
NTK_ROPE = Rule(_read_ntk, _write_ntk)
SECTIONS = Rule(lambda header, values: {}, _write_sections)
