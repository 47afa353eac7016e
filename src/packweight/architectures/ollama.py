"""Files from Ollama's own converter, in llama.cpp's terms."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packweight.architectures.header import Header
from packweight.errors import PackweightError

ARCHITECTURE_NAMES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "qwen25vl": "qwen2vl"}

# The vision and audio towers, their projector and the draft layers lie in the text model's file.
_OTHER_MODELS = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_QWEN35_NAMES = {r"\.ssm_dt$": ".ssm_dt.bias"}
_TENSOR_NAMES = {
    "qwen35": _QWEN35_NAMES,
    "qwen35moe": _QWEN35_NAMES,
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"},
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
    "nemotron_h_moe": {r"\.ffn_latent_in\.": ".ffn_latent_down.", r"\.ffn_latent_out\.": ".ffn_latent_up."},
    "gpt-oss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
}
_GEMMA3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_SCALED_GEMMA3_CONTEXT = 131072


def is_of_another_model(tensor: str) -> bool:
    return tensor.startswith(_OTHER_MODELS)


def tensor_name(architecture: str, name: str) -> str:
    for pattern, usual in _TENSOR_NAMES.get(architecture, {}).items():
        name = re.sub(pattern, usual, name)
    return name


def translate(header: Header, metadata: Mapping[str, Any]) -> Header:
    """The text model's header. That of another converter's file stays as it is."""
    if header.architecture == "gemma3" and _is_ollamas_gemma3(header, metadata):
        header = header.with_keys(_gemma3_keys(header) | dict(header.keys))
    if header.keys.get("rope.scaling.type") in ("", "default"):
        header = header.with_keys({"rope.scaling.type": "none"})
    if header.architecture == "mistral3":
        header = header.with_keys(_mistral3_keys(header) | dict(header.keys))
    if header.architecture == "lfm2" and (shape := header.shapes.get("blk.0.ffn_up.weight")):
        header = header.with_keys({"feed_forward_length": shape[0]})  # it states the one before LFM2's formula
    if header.architecture == "gptoss":
        if "blk.0.ffn_gate_up_exps.weight" in header.shapes:
            raise PackweightError("its experts are in a layout that only early versions of Ollama read")
        header = header.with_keys({"rope.scaling.type": header.get("rope.scaling.type", "yarn")})
    architecture = ARCHITECTURE_NAMES.get(header.architecture, header.architecture)
    shapes = {tensor_name(architecture, n): shape for n, shape in header.shapes.items() if not is_of_another_model(n)}
    return replace(header, architecture=architecture, shapes=shapes)


def _mistral3_keys(header: Header) -> dict[str, Any]:
    """Every released model that scales its queries has a YaRN strength of 1."""
    header.require("rope.scaling.mscale", 1.0)
    beta = header.get("rope.scaling_beta", None)
    return {
        "attention.temperature_scale": beta,
        "rope.scaling.yarn_log_multiplier": header.get("rope.scaling.mscale_all_dim", None if beta is None else 1.0),
        **{
            f"rope.scaling.yarn_{name}": header.get(f"rope.scaling.{name}", 0) or None
            for name in ("beta_fast", "beta_slow")
        },
    }


def _is_ollamas_gemma3(header: Header, metadata: Mapping[str, Any]) -> bool:
    return (
        any(key in metadata for key in _GEMMA3_MARKS)
        or any(map(is_of_another_model, header.shapes))
        or "attention.layer_norm_rms_epsilon" not in header.keys
    )


def _gemma3_keys(header: Header) -> dict[str, Any]:
    """What Ollama's engine knows without being told."""
    keys = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": header.get("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": header.get("rope.local.freq_base", 1e4),
    }
    if header.get("context_length") >= _SCALED_GEMMA3_CONTEXT:  # every size but 1B
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return keys
