"""The models that vLLM's own code is known to compute as transformers' does. tests/hosts compares each."""

import math
from typing import Any

from packweight.errors import PackweightError

_SILU: dict[str, Any] = {"hidden_act": "silu"}
_LLAMA = _SILU | {"sliding_window": None}
_QWEN = _SILU | {"use_sliding_window": False, "attention_bias": False}
_OLMOE = {"attention_bias": False, "clip_qkv": None, "norm_topk_prob": False, "tie_word_embeddings": False}
# Each model type, with the settings that the two libraries treat alike only at one value.
MODEL_TYPES: dict[str, dict[str, Any]] = {
    "gemma3_text": {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    "granite": _LLAMA,
    "llama": _LLAMA,
    "mistral": _SILU | {"layer_types": None},
    "mixtral": _SILU,
    "olmoe": _LLAMA | _OLMOE | {"rms_norm_eps": 1e-5},
    "phi3": _SILU,
    "qwen2": _SILU | {"use_sliding_window": False},
    "qwen2_moe": _SILU | {"use_sliding_window": False},
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN,
}
# Not longrope or dynamic: transformers chooses their frequencies by a sequence's length, and vLLM once for all.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_supported(config: Any) -> None:
    if config.model_type not in MODEL_TYPES:
        raise PackweightError(
            f"packweight does not run {config.model_type} models in vLLM, only {', '.join(MODEL_TYPES)}"
        )
    if not config.architectures[0].endswith("ForCausalLM"):
        raise PackweightError(f"packweight runs only models that generate in vLLM, not a {config.architectures[0]}")
    for name, fixed in MODEL_TYPES[config.model_type].items():
        value = getattr(config, name, fixed)
        if not (math.isclose(value, fixed, rel_tol=1e-6) if isinstance(fixed, float) else value == fixed):
            raise PackweightError(f"vLLM would not compute a {config.model_type} with {name}={value!r} as stated")
    ropes = config.rope_parameters
    for rope in [ropes] if "rope_type" in ropes else ropes.values():
        if rope["rope_type"] not in ROPE_TYPES:
            raise PackweightError(
                f"packweight does not run {rope['rope_type']} rotary embeddings in vLLM, only {', '.join(ROPE_TYPES)}"
            )
        if config.model_type != "phi3" and rope.get("partial_rotary_factor", 1) != 1:
            raise PackweightError(f"vLLM and transformers differ on a {config.model_type} with partial_rotary_factor")


def name_in_vllm(model_type: str, name: str) -> str:
    return name.replace(".mlp.", ".block_sparse_moe.") if model_type == "mixtral" else name
