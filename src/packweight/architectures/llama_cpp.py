"""Where llama.cpp does not follow a file: the keys that it ignores, and the tensors and sizes that it cannot load.

The comparisons of `make test-peers` hold this table to llama.cpp itself.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.header import Header
from packweight.architectures.records.mamba import has_convolution_bias
from packweight.architectures.records.others import WINDOWED_EXAONE_LAYERS
from packweight.architectures.routing import SOFTMAX, group_limits, group_quirks
from packweight.architectures.rules import all_but_every

_NO_WINDOW = 1 << 30
_SYMMETRIC_WINDOWS = ("modern-bert", "gemma-embedding")
_GEMMA3N_OWN_KV_LAYERS = 20
_GEMMA3N_SPARSE_LAYERS = 10
_GEMMA3N_SPARSITY = 1.6448536  # the normal distribution's 95% quantile
_GEMMA3N_WIDE = 4096
_NORMED_COMMAND_R_LAYERS = 64
_LARGEST_LATENT_EPSILON = 1e-5

# A pattern of tensor names -> the setting that gives rise to them.
_BIASES = {r"attn_output\.bias": "attention_bias", r"ffn_(gate|up|down)\.bias": "mlp_bias"}
_DIVISORS = {r"rope_freqs": "rope_parameters"}
_LONG_ROPE = {r"rope_factors": "rope_parameters"}
_OWN_HEAD = {r"^output\.weight": "tie_word_embeddings"}
_MAMBA_BIAS = {r"ssm_in\.bias": "mamba_proj_bias"}
_EXTRAS = _BIASES | _DIVISORS | _LONG_ROPE
# It loads a LoRA for any tensor, but looks these up or multiplies with them directly, which leaves the LoRA out.
_NO_LORA = re.compile(
    r"position_embd|token_types|^cls\.|per_layer_(token_embd|model_proj)|altup_(proj|unembd_proj|router)\.|attn_rel_b|_norm\."
    r"|(?<!short)conv|attn_(q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)\.|ffn_latent"
)


@dataclass(frozen=True)
class Loader:
    """llama.cpp's loader for one architecture."""

    unknown_tensors: Mapping[str, str] = field(default_factory=lambda: _EXTRAS)
    required_tensors: Mapping[str, str] = field(default_factory=dict)
    needs_head: bool = False  # it does not fall back on the embedding
    rotates_part: bool = False  # RoPE may cover part of a head, in transformers' model too
    # The values that it takes in place of the file's. None: it does not read the key.
    fixed_keys: Callable[[Header], dict[str, Any]] = lambda header: {}
    # What it demands of the sizes -> whether the file has that.
    size_limits: Callable[[Header], dict[str, bool]] = lambda header: {}
    # Tensors that it loads and never uses.
    unused_tensors: Callable[[Header], dict[str, Tensor]] = lambda header: {}
    # A setting that it follows in a way of its own, which no key states -> how, if it does so in this file.
    quirks: Callable[[Header], dict[str, str | bool]] = lambda header: {}
    no_lora: tuple[str, ...] = ()  # patterns, besides those for all architectures

    def applies_lora(self, name: str) -> bool:
        is_skipped = _NO_LORA.search(name) or any(re.search(pattern, name) for pattern in self.no_lora)
        return name.endswith(".weight") and not is_skipped

    def view(self, header: Header) -> Header:
        """The header that states what llama.cpp computes for this one."""
        ignored = dict.fromkeys(f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate"))
        if has_one_sided_window(header):
            ignored["attention.sliding_window"] = _NO_WINDOW
        return header.with_keys(ignored | self.fixed_keys(header))

    def misfit(self, header: Header) -> tuple[str, str] | None:
        """A setting whose tensors llama.cpp cannot load, or that it computes otherwise, and why."""
        for pattern, setting in self.unknown_tensors.items():
            if name := next((name for name in header.shapes if re.search(pattern, name)), None):
                return setting, f"llama.cpp has no place for the tensor {name}"
        for name, setting in self.required_tensors.items():
            if name not in header.shapes:
                return setting, f"llama.cpp needs the tensor {name}"
        return next(((setting, f"llama.cpp {how}") for setting, how in self.quirks(header).items() if how), None)


def has_one_sided_window(header: Header) -> bool:
    """Without a causal mask, llama.cpp's window still hides only earlier tokens. No transformers model does that, so
    the two agree only in a context that the window covers.
    """
    has_window = header.architecture not in _SYMMETRIC_WINDOWS and header.get("attention.sliding_window", 0)
    return not header.get("attention.causal", True) and bool(has_window)


def _square_attention(header: Header) -> dict[str, bool]:
    width = header.get("attention.head_count") * header.get("attention.key_length")
    return {"num_attention_heads * head_dim = hidden_size": width == header.get("embedding_length")}


def _olmoe_limits(header: Header) -> dict[str, bool]:
    ungrouped = header.get("attention.head_count") == header.get("attention.head_count_kv")
    return _square_attention(header) | {"num_key_value_heads = num_attention_heads": ungrouped}


def _delta_net_limits(header: Header) -> dict[str, bool]:
    square = header.get("ssm.inner_size") == header.get("ssm.state_size") * header.get("ssm.time_step_rank")
    return {
        "linear_key_head_dim = linear_value_head_dim": square,
        "both kinds of layer_types": len(set(header.get("attention.recurrent_layers"))) == 2,
        "sum(mrope_section) <= head_dim": sum(header.get("rope.dimension_sections", ()))
        <= header.get("attention.key_length"),
    }


def _sliding_layer(header: Header) -> dict[str, bool]:
    slides = header.get("attention.sliding_window", 0) and any(header.get("attention.sliding_window_pattern", [True]))
    return {"a sliding layer among the layer_types": bool(slides)}


def _own_kv_layers(header: Header) -> int:
    return header.layers - header.get("attention.shared_kv_layers")


def _gemma3n_limits(header: Header) -> dict[str, bool]:
    return _sliding_layer(header) | {
        "altup_num_inputs = 4": header.get("altup.num_inputs") == 4,
        "laurel_rank = 64": header.shapes["blk.0.laurel_l.weight"][0] == 64,
        "hidden_size_per_layer_input = 256": header.get("embedding_length_per_layer_input") == 256,
        "one intermediate_size for all layers": len(set(header.per_layer("feed_forward_length"))) == 1,
        f"num_kv_shared_layers = num_hidden_layers - {_GEMMA3N_OWN_KV_LAYERS}": all(
            f"blk.{layer}.attn_k.weight" in header.shapes for layer in range(header.layers)
        ),
    }


def _gemma3n_keys(header: Header) -> dict[str, Any]:
    layers, slides = header.layers, list(header.get("attention.sliding_window_pattern"))
    if layers > _GEMMA3N_OWN_KV_LAYERS:  # later layers take their keys from these two
        slides[_GEMMA3N_OWN_KV_LAYERS - 2 : _GEMMA3N_OWN_KV_LAYERS] = True, False
    # Its variance divides by width - 1, and transformers' by the width. In wide layers that is only rounding.
    width = header.get("feed_forward_length")
    quantile = _GEMMA3N_SPARSITY * (1 if width >= _GEMMA3N_WIDE else (width / (width - 1)) ** 0.5)
    return {
        "altup.active_idx": 0,
        "attention.shared_kv_layers": max(layers - _GEMMA3N_OWN_KV_LAYERS, 0),
        "attention.sliding_window_pattern": slides,
        "activation_sparsity_scale": [
            quantile if layer < _GEMMA3N_SPARSE_LAYERS else -torch.inf for layer in range(layers)
        ],
        "final_logit_softcapping": None,
    }


def _gemma3n_shared_projections(header: Header) -> dict[str, Tensor]:
    if _own_kv_layers(header) != _GEMMA3N_OWN_KV_LAYERS:
        return {}
    return {
        f"blk.{layer}.{name}": torch.zeros((), dtype=dtype).expand(header.shapes[f"blk.0.{name}"])
        for layer in range(_GEMMA3N_OWN_KV_LAYERS, header.layers)
        for name, dtype in (
            ("attn_k.weight", torch.float16),
            ("attn_v.weight", torch.float16),
            ("attn_k_norm.weight", torch.float32),
        )
        if f"blk.{layer}.{name}" not in header.shapes
    }


def _gemma4_limits(header: Header) -> dict[str, bool]:
    own, slides = _own_kv_layers(header), header.get("attention.sliding_window_pattern")
    return _sliding_layer(header) | {
        "two layers with keys of their own": own >= 2,
        "a sliding and then a full layer before the num_kv_shared_layers": all(
            slides[own - 2 if slide else own - 1] == slide for slide in slides[own:]
        ),
    }


def _deepseek_limits(header: Header) -> dict[str, bool]:
    is_lite = header.layers in (26, 27) or (header.layers, header.get("vocab_size")) == (48, 128256)
    return group_limits(header) | {
        f"no q_lora_rank in a model of {header.layers} layers": not (is_lite and header.get("attention.q_lora_rank"))
    }


def _deepseek_quirks(header: Header) -> dict[str, str | bool]:
    stretched = header.get("rope.scaling.factor", 1) != 1 and not header.get("rope.scaling.yarn_log_multiplier", 0)
    softmax_groups = header.get("expert_gating_func") == SOFTMAX and header.get("expert_group_count", 1) > 1
    # The released models' epsilons are too small for the difference to show.
    large_epsilon = header.get("attention.layer_norm_rms_epsilon") > _LARGEST_LATENT_EPSILON
    return group_quirks(header) | {
        "rope_parameters": stretched and "scales all attention logits, as only YaRN with mscale_all_dim does",
        "topk_method": softmax_groups and "ranks a group of experts by its best two, and not by its best",
        "rms_norm_eps": large_epsilon and "normalises the latents with it, where transformers always takes 1e-6",
    }


def _llama4_limits(header: Header) -> dict[str, bool]:
    step, layers = header.get("interleave_moe_layer_step"), range(header.layers)
    sparse = [f"blk.{layer}.ffn_gate_inp.weight" in header.shapes for layer in layers]
    return {
        "experts in evenly spaced moe_layers": bool(step) and sparse == [(layer + 1) % step == 0 for layer in layers],
        "a chunked layer among the layer_types": header.get("attention.sliding_window", None) != 0,
        "4 layers or more": header.layers >= 4,
    }


def _llama4_keys(header: Header) -> dict[str, Any]:
    return {"attention.rope_pattern": all_but_every(4, header.layers), "attention.causal": None}


def _hybrid_limits(header: Header) -> dict[str, bool]:
    taps = [shape[-1] for name, shape in header.shapes.items() if name.endswith(("conv1d.weight", ".conv.weight"))]
    has_attention = any(name.endswith("attn_k.weight") for name in header.shapes)
    return {
        "both attention and recurrent layers": has_attention and bool(taps),
        "convolutions over 2 tokens or more": 1 not in taps,
    }


def _mamba_limits(header: Header) -> dict[str, bool]:
    return _hybrid_limits(header) | {"a bias in the convolutions": has_convolution_bias(header)}


def _granite_hybrid_limits(header: Header) -> dict[str, bool]:
    doubles = header.get("ssm.inner_size") == 2 * header.get("embedding_length")
    return _mamba_limits(header) | {"mamba_expand = 2": doubles}


def _command_r_limits(header: Header) -> dict[str, bool]:
    as_assumed = ("blk.0.attn_q_norm.weight" in header.shapes) == (header.layers >= _NORMED_COMMAND_R_LAYERS)
    return {f"use_qk_norm from {_NORMED_COMMAND_R_LAYERS} layers on, and only then": as_assumed}


def _full_layer(header: Header) -> dict[str, bool]:
    pattern = header.get("attention.sliding_window_pattern", None)
    # Without a list, EmbeddingGemma's first full layer is its sixth, and ModernBERT's its first.
    usual = header.layers >= 6 or header.architecture == "modern-bert"
    has_full = not all(pattern) if isinstance(pattern, list) else usual
    return {"a full layer among the layer_types": has_full}


def _t5_limits(header: Header) -> dict[str, bool]:
    return {"num_decoder_layers <= num_layers": header.get("decoder_block_count") <= header.layers}


def _exaone_keys(header: Header) -> dict[str, Any]:
    return {} if header.layers == WINDOWED_EXAONE_LAYERS else {"attention.sliding_window": None}


def _all(*limits: Callable[[Header], dict[str, bool]]) -> Callable[[Header], dict[str, bool]]:
    return lambda header: {demand: met for each in limits for demand, met in each(header).items()}


def _keeping(*keys: str) -> Callable[[Header], dict[str, Any]]:
    return lambda header: {key: header.get(key, None) for key in keys}


def _ignoring(*keys: str) -> Callable[[Header], dict[str, Any]]:
    return lambda header: dict.fromkeys(keys)


_LLAMA = Loader(unknown_tensors={})
_SQUARE = Loader(size_limits=_square_attention)
_SQUARE_WITH_HEAD = replace(_SQUARE, needs_head=True)
_TIED = Loader(_EXTRAS | _OWN_HEAD)
# It also normalises the linear layers' queries and keys with this epsilon, where transformers always takes 1e-6.
_QWEN35 = Loader(
    rotates_part=True,
    size_limits=_delta_net_limits,
    fixed_keys=lambda header: {"attention.layer_norm_rms_epsilon": 1e-6},
)
_LFM2 = Loader(
    {r"shortconv.*bias": "conv_bias"} | _DIVISORS | _LONG_ROPE, size_limits=_all(_square_attention, _hybrid_limits)
)
# It has no RoPE, whatever its files say.
_NEMOTRON = Loader({r"ssm_in\.bias": "use_bias"}, rotates_part=True, size_limits=_mamba_limits)
_ANYTHING = Loader(unknown_tensors={}, rotates_part=True)

_LOADERS = {
    **dict.fromkeys(("llama", "granite", "minicpm"), _LLAMA),
    "granitemoe": replace(_LLAMA, fixed_keys=_ignoring("rope.scaling.finetuned")),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "gemma3", "hunyuan-dense"), Loader()),
    **dict.fromkeys(("olmo", "qwen2", "qwen2vl"), _SQUARE),
    **dict.fromkeys(("internlm2", "qwen2moe"), _SQUARE_WITH_HEAD),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _QWEN35),
    "modern-bert": Loader({r"_norm\.bias": "norm_bias"} | _EXTRAS, size_limits=_full_layer),
    "gemma-embedding": Loader(size_limits=_all(_sliding_layer, _full_layer)),
    "t5": replace(_ANYTHING, size_limits=_t5_limits),
    "gemma": _TIED,
    "gemma2": replace(_TIED, size_limits=_sliding_layer),
    "smollm3": Loader(fixed_keys=_ignoring("attention.rope_pattern")),
    "olmo2": replace(_SQUARE_WITH_HEAD, fixed_keys=_ignoring("rope.freq_base_swa")),
    "olmoe": Loader(needs_head=True, size_limits=_olmoe_limits),
    "gemma3n": Loader(
        fixed_keys=_gemma3n_keys, size_limits=_gemma3n_limits, unused_tensors=_gemma3n_shared_projections
    ),
    # Without a causal mask it lifts only that of the sliding layers, which no transformers model does.
    "gemma4": Loader(_BIASES, rotates_part=True, fixed_keys=_ignoring("attention.causal"), size_limits=_gemma4_limits),
    "phi3": replace(
        _SQUARE,
        unknown_tensors=_BIASES | _DIVISORS,
        rotates_part=True,
        fixed_keys=_ignoring("attention.sliding_window"),
    ),
    "chatglm": replace(_SQUARE, rotates_part=True),
    "glm4": Loader(rotates_part=True),
    # The one difference that is let through: llama.cpp rounds the limits of YaRN's ramp, as for every gpt-oss file,
    # and the released models do not. Its own yarn_truncate key says so, but its loader does not read that yet.
    "gpt-oss": Loader(
        _DIVISORS | _LONG_ROPE,
        required_tensors={"blk.0.attn_output.bias": "attention_bias"},
        needs_head=True,
        size_limits=_sliding_layer,
        fixed_keys=_keeping("rope.scaling.yarn_truncate"),
    ),
    "mistral3": replace(_LLAMA, fixed_keys=_keeping("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")),
    "llama4": Loader(_BIASES | _LONG_ROPE, size_limits=_llama4_limits, fixed_keys=_llama4_keys),
    "deepseek2": Loader(size_limits=_deepseek_limits, quirks=_deepseek_quirks, no_lora=(r"attn_q\.|^output\.",)),
    "glm4moe": Loader(rotates_part=True, size_limits=group_limits, quirks=group_quirks),
    "minimax-m2": Loader(needs_head=True, rotates_part=True),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "granitehybrid": Loader(_MAMBA_BIAS | _LONG_ROPE, size_limits=_granite_hybrid_limits),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": replace(
        _NEMOTRON,
        unknown_tensors={r"ssm_in\.bias": "use_bias", r"(shexp|latent_up)\.bias": "mlp_bias"},
        size_limits=_all(_mamba_limits, group_limits),
        quirks=group_quirks,
    ),
    "falcon-h1": Loader(
        {r"attn_output\.bias": "attention_bias", r"ssm_out\.bias": "projectors_bias"}
        | _MAMBA_BIAS
        | _DIVISORS
        | _LONG_ROPE,
        size_limits=_mamba_limits,
    ),
    "command-r": replace(_TIED, size_limits=_all(_square_attention, _command_r_limits)),
    "cohere2": replace(_TIED, size_limits=_all(_square_attention, _sliding_layer)),
    "phi2": replace(
        _SQUARE_WITH_HEAD, unknown_tensors={r"attn_q_norm": "qk_layernorm"} | _DIVISORS | _LONG_ROPE, rotates_part=True
    ),
    "starcoder2": replace(
        _SQUARE, unknown_tensors=_DIVISORS | _LONG_ROPE, required_tensors={"blk.0.attn_output.bias": "use_bias"}
    ),
    "exaone4": replace(_SQUARE, unknown_tensors=_LONG_ROPE, fixed_keys=_exaone_keys),
    "ernie4_5": Loader({r"ffn_down\.bias": "use_bias"} | _DIVISORS | _LONG_ROPE),
    "seed_oss": Loader(_EXTRAS | {r"attn_output\.bias": "attention_out_bias"}),
}


def loader_of(architecture: str) -> Loader:
    """An architecture that is not listed here is taken to follow its file."""
    return _LOADERS.get(architecture, _ANYTHING)
