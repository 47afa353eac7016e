"""Between ChatGLM's config.json and that of `glm`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError

_BASE = 10000.0
_ROTATED_SHARE = 0.5
# ChatGLM2-6B-32K divides positions by its rope_ratio. Later models multiply the base, by 50 or more.
_CHATGLM2_RATIO = 16
_SIZES = {
    "padded_vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "kv_channels": "head_dim",
}
# ChatGLM's key, with glm's and the default.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "layernorm_epsilon": ("rms_norm_eps", 1e-5),
    "add_qkv_bias": ("attention_bias", False),
    "seq_length": ("max_position_embeddings", 2048),
    "attention_dropout": ("attention_dropout", 0.0),
    "pad_token_id": ("pad_token_id", None),
    "eos_token_id": ("eos_token_id", None),
}
# `glm` can express no other values of these.
_FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "pre_seq_len": None,
    "vision_config": None,
}
_WEIGHTS_ONLY = "its weights still open with `pw.load`, or with `pw.load_into` and a module of your own"


def is_first_generation(config: Mapping[str, Any]) -> bool:
    return "position_encoding_2d" in config or "inner_hidden_size" in config


def is_chatglm2(folder: Path) -> bool | None:
    """No config key tells ChatGLM2 from ChatGLM3, but only the latter knows of roles. None: the folder does not say."""
    settings = read_json(folder / "tokenizer_config.json")
    names = f"{read_json(folder / 'config.json').get('_name_or_path')} {settings.get('name_or_path')}".lower()
    code = folder / "tokenization_chatglm.py"
    files = [file for file in (code, folder / "chat_template.jinja") if file.is_file()]
    text = str(settings) + "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)
    if "<|assistant|>" in text or "chatglm3" in names or "glm-4" in names:
        return False
    return True if "chatglm2" in names or code.is_file() or "[Round " in text else None


def to_glm(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    if is_first_generation(config):
        raise PackweightError(
            f"{folder} is the first-generation ChatGLM-6B, which has no counterpart in transformers, and code in a "
            f"checkpoint is never run; {_WEIGHTS_ONLY}"
        )
    for key, value in _FIXED.items():
        if bool(config.get(key, value)) != bool(value):
            raise PackweightError(f"{file} sets {key}, to a value that `glm` cannot express; {_WEIGHTS_ONLY}")
    groups = "multi_query_group_num" if config.get("multi_query_attention") else "num_attention_heads"
    for key in (*_SIZES, groups):
        if type(config.get(key)) is not int or config[key] < 1:
            raise PackweightError(f"{file} needs a positive integer for {key}, not {config.get(key)!r}")
    ratio = config.get("rope_ratio") or 1
    if not isinstance(ratio, int | float) or not 0 < ratio < 1e30:
        raise PackweightError(f"{file} needs a positive number for rope_ratio, not {ratio!r}")
    rope = {"rope_type": "default", "rope_theta": _BASE * ratio, "partial_rotary_factor": _ROTATED_SHARE}
    second = is_chatglm2(folder)
    if ratio != 1 and (ratio == _CHATGLM2_RATIO if second is None else second):
        rope |= {"rope_type": "linear", "rope_theta": _BASE, "factor": float(ratio)}
    return {
        **{ours: config[theirs] for theirs, ours in _SIZES.items()},
        **{ours: config.get(theirs, default) for theirs, (ours, default) in _SETTINGS.items()},
        "model_type": "glm",
        "num_key_value_heads": config[groups],
        "rope_parameters": rope,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "dtype": config.get("dtype") or config.get("torch_dtype"),
    }


def from_glm(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """None where ChatGLM's config cannot describe the model."""
    if config["model_type"] != "glm" or config["architectures"] != ["GlmForCausalLM"]:
        return None
    rope = config["rope_parameters"]
    linear = rope["rope_type"] == "linear" and rope["rope_theta"] == _BASE
    if config["tie_word_embeddings"] or config["hidden_act"] != "silu":
        return None
    if not (linear or rope["rope_type"] == "default") or rope.get("partial_rotary_factor") != _ROTATED_SHARE:
        return None
    ratio = rope["factor"] if linear else rope["rope_theta"] / _BASE
    ambiguous = linear != (ratio == _CHATGLM2_RATIO)
    model = "modeling_chatglm.ChatGLMForConditionalGeneration"
    return {
        **{theirs: config[ours] for theirs, ours in _SIZES.items()},
        **{theirs: config.get(ours, default) for theirs, (ours, default) in _SETTINGS.items()},
        **{key: value for key, value in _FIXED.items() if value is not None},
        **({"_name_or_path": "chatglm2" if linear else "chatglm3"} if ambiguous else {}),
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "auto_map": {
            "AutoConfig": "configuration_chatglm.ChatGLMConfig",
            "AutoModel": model,
            "AutoModelForCausalLM": model,
        },
        "multi_query_attention": config["num_key_value_heads"] != config["num_attention_heads"],
        "multi_query_group_num": config["num_key_value_heads"],
        "rope_ratio": ratio,
        "original_rope": True,
        "tie_word_embeddings": False,
        "torch_dtype": config.get("dtype"),
    }
