"""The architectures that GGUF files are read as and written from. Each entry says how it differs from another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packweight.architectures import gemma, rules, transforms
from packweight.architectures.record import Architecture
from packweight.architectures.rope import OPTIONAL_ROPE, ROPE, SECTIONS, rope_by_layer_type
from packweight.errors import PackweightError


def _variant(base: Architecture, name: str, model_type: str, **changes: Any) -> Architecture:
    """Tables are merged with the base's, where None removes a line. Other fields are replaced."""
    for table in ("tensors", "keys"):
        merged = {**getattr(base, table), **changes.get(table, {})}
        # The changes come first, so that they win where two of the model's names share a GGUF name.
        changes[table] = {key: merged[key] for key in (*changes.get(table, {}), *merged) if merged[key] is not None}
    changes["defaults"] = {**base.defaults, **changes.get("defaults", {})}
    changes.setdefault("when", lambda header: True)
    return replace(base, name=name, model_type=model_type, **changes)


def _layer(names: Mapping[str, Any], model: str = "model.layers.{}.", file: str = "blk.{}.") -> dict[str, Any]:
    def stored(name: Any) -> Any:
        return tuple(map(stored, name)) if isinstance(name, tuple) else name and file + name

    return {model + name: stored(target) for name, target in names.items()}


def _experts(block: str = "mlp", router: str = "gate") -> dict[str, Any]:
    return _layer(
        {
            f"{block}.{router}": "ffn_gate_inp",
            f"{block}.experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
            f"{block}.experts.down_proj": "ffn_down_exps.weight",
        }
    )


# fmt: off
_DECODER = Architecture(
    "", "",
    tensors={
        "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
        **_layer({
            "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
            "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
            "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
            "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
        }),
    },
    keys={
        "num_hidden_layers": "block_count", "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length", "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count", "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    },
    rules=(rules.HEADS, rules.BIASES, ROPE),
)
_SILU_DECODER = _variant(_DECODER, "", "", defaults={"hidden_act": "silu"})
_EXPERT_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_QWEN_EXPERT_KEYS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_FUSED_MLP = _layer({"mlp.gate_up_proj": "ffn_up", "mlp.gate_proj": None, "mlp.up_proj": None})
_NORMS_AFTER = _layer({
    "post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm",
})
_SHARED_EXPERT = _layer({
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp", "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
})
_SHARED_EXPERT_GATE = (r"shared_expert_gate\.", transforms.ONE_ROW)

LLAMA = _variant(
    _SILU_DECODER, "llama", "llama",
    transforms=((r"\.q_proj\.", transforms.QUERY_PAIRS), (r"\.k_proj\.", transforms.KEY_PAIRS)),
)
# Equals Llama but for a window, which llama.cpp does not apply. Only our own key tells the two apart.
MISTRAL = _variant(LLAMA, "llama", "mistral", defaults={"sliding_window": None}, when=lambda header: False)
MIXTRAL = _variant(
    LLAMA, "llama", "mixtral", tensors=_experts(), keys=_EXPERT_KEYS,
    when=lambda header: bool(header.get("expert_count", 0)),
)
# InternLM2 and MiniCPM have no classes in transformers. Once converted, they compute what Llama and Granite do.
INTERNLM2 = _variant(LLAMA, "internlm2", "llama")
SMOLLM3 = _variant(LLAMA, "smollm3", "smollm3", rules=(*LLAMA.rules, rules.LAYERS_WITHOUT_ROPE))

_SCALED_LLAMA = _variant(
    LLAMA, "granite", "granite",
    keys={
        "embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    defaults={"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0},
    rules=(*LLAMA.rules, rules.ATTENTION_SCALE),
)
GRANITE = _variant(_SCALED_LLAMA, "granite", "granite", rules=(*_SCALED_LLAMA.rules, OPTIONAL_ROPE))
MINICPM = _variant(_SCALED_LLAMA, "minicpm", "granite", rules=(*_SCALED_LLAMA.rules, rules.MINICPM_SCALES))
GRANITE_MOE = _variant(
    _SCALED_LLAMA, "granitemoe", "granitemoe", tensors=_experts("block_sparse_moe", "router"), keys=_EXPERT_KEYS
)

OLMO = _variant(
    LLAMA, "olmo", "olmo", keys={"rms_norm_eps": None, "clip_qkv": "attention.clamp_kqv"},
    defaults={"clip_qkv": None}, rules=(*LLAMA.rules, rules.OLMO_EPSILON),
)
OLMO2 = _variant(_SILU_DECODER, "olmo2", "olmo2", tensors=_NORMS_AFTER)
OLMO3 = _variant(
    OLMO2, "olmo2", "olmo3",
    rules=(rules.HEADS, rules.BIASES, rope_by_layer_type(), rules.sliding_window(4, stated=True)),
    when=lambda header: bool(header.get("attention.sliding_window", 0)),
)
OLMOE = _variant(
    _SILU_DECODER, "olmoe", "olmoe", tensors=_experts(), keys=_QWEN_EXPERT_KEYS,
    defaults={"norm_topk_prob": False, "clip_qkv": None},
)

QWEN2 = _variant(_SILU_DECODER, "qwen2", "qwen2", defaults={"use_sliding_window": False}, rules=(rules.HEADS, ROPE))
QWEN3 = _variant(QWEN2, "qwen3", "qwen3", rules=_DECODER.rules)
QWEN2_MOE = _variant(
    QWEN2, "qwen2moe", "qwen2_moe", tensors=_experts() | _SHARED_EXPERT, keys=_QWEN_EXPERT_KEYS,
    defaults={"norm_topk_prob": False}, transforms=(_SHARED_EXPERT_GATE,),
    rules=(*QWEN2.rules, rules.QKV_BIAS, rules.EXPERT_WIDTH, rules.SHARED_EXPERT_WIDTH),
)
QWEN3_MOE = _variant(
    QWEN3, "qwen3moe", "qwen3_moe", tensors=_experts(), keys=_QWEN_EXPERT_KEYS,
    defaults={"norm_topk_prob": True}, rules=(*QWEN3.rules, rules.EXPERT_WIDTH),
)
QWEN35 = _variant(
    _SILU_DECODER, "qwen35", "qwen3_5_text",
    tensors=_layer({
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d", "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
        "linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias",
    }),
    keys={
        "linear_conv_kernel_dim": "ssm.conv_kernel", "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
    },
    rules=(rules.fractional_rope(0.25), *_DECODER.rules, rules.LINEAR_ATTENTION),
    transforms=(
        (r"(?<!linear_attn\.)norm\.weight", transforms.PLUS_ONE),
        (r"in_proj_qkv|conv1d", transforms.VALUE_HEADS_AFTER_KEYS),
        (r"in_proj_[zba]\.|A_log|dt_bias", transforms.VALUE_HEAD_ROWS),
        (r"out_proj", transforms.VALUE_HEAD_COLUMNS),
        (r"conv1d", transforms.SQUEEZE_KERNEL),
        (r"A_log", transforms.NEGATIVE_EXP),
    ),
)
QWEN35_MOE = _variant(
    QWEN35, "qwen35moe", "qwen3_5_moe_text", tensors=_experts() | _SHARED_EXPERT,
    keys={**_QWEN_EXPERT_KEYS, "intermediate_size": None},
    rules=(*QWEN35.rules, rules.EXPERT_WIDTH, rules.SHARED_EXPERT_WIDTH),
    transforms=(*QWEN35.transforms, _SHARED_EXPERT_GATE),
)

GEMMA = _variant(_DECODER, "gemma", "gemma", transforms=((r"norm\.weight", transforms.PLUS_ONE),))
GEMMA2 = _variant(
    GEMMA, "gemma2", "gemma2", tensors=_NORMS_AFTER | _layer({"pre_feedforward_layernorm": "ffn_norm"}),
    keys={"attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "final_logit_softcapping"},
    defaults={"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    rules=(*GEMMA.rules, rules.sliding_window(2, default=4096), rules.query_scale(layers_of_27b=46), rules.SOFTCAP),
)
GEMMA3 = _variant(
    GEMMA2, "gemma3", "gemma3_text", keys={"attn_logit_softcapping": None},
    defaults={"attn_logit_softcapping": None, "final_logit_softcapping": None},
    rules=(
        rules.HEADS, rules.BIASES, rope_by_layer_type(sliding_base=10000.0),
        rules.sliding_window(6), rules.query_scale(layers_of_27b=62),
    ),
)
_LAYER_INPUTS = {
    "model.embed_tokens_per_layer": "per_layer_token_embd", "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **_layer({
        "per_layer_input_gate": "inp_gate", "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm",
    }),
}
_LAYER_EMBEDDING = (r"embed_tokens_per_layer", transforms.WHOLE_VOCABULARY)
GEMMA3N = _variant(
    GEMMA3, "gemma3n", "gemma3n_text",
    tensors={
        **_LAYER_INPUTS,
        "model.altup_projections.{}": "altup_proj.{}", "model.altup_unembed_projections.{}": "altup_unembd_proj.{}",
        **_layer({
            "altup.correct_output_scale": "altup_correct_scale.weight", "altup.correction_coefs": "altup_correct_coef",
            "altup.prediction_coefs": "altup_predict_coef", "altup.modality_router": "altup_router",
            "altup.router_norm": "altup_router_norm", "laurel.linear_left": "laurel_l",
            "laurel.linear_right": "laurel_r", "laurel.post_laurel_norm": "laurel_post_norm",
        }),
    },
    keys={"intermediate_size": None}, defaults={"final_logit_softcapping": 30.0, "altup_correct_scale": True},
    transforms=(_LAYER_EMBEDDING,),
    rules=(
        rules.HEADS, rules.BIASES, rope_by_layer_type(sliding_base=10000.0), rules.sliding_window(5, stated=True),
        gemma.LAYER_INPUTS, gemma.ALTUP,
    ),
)
GEMMA4 = _variant(
    GEMMA3, "gemma4", "gemma4_text",
    tensors=_LAYER_INPUTS | _layer({
        "layer_scalar": "layer_output_scale.weight", "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        "experts.down_proj": "ffn_down_exps.weight", "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1", "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }),
    keys={"intermediate_size": None}, transforms=(_LAYER_EMBEDDING,),
    rules=(
        rules.BIASES, rules.sliding_window(6, stated=True), gemma.SIZES_BY_LAYER, gemma.PROPORTIONAL_ROPE,
        gemma.LAYER_INPUTS, gemma.OPTIONAL_EXPERTS, gemma.LOGIT_CAP,
    ),
)

PHI3 = _variant(
    _SILU_DECODER, "phi3", "phi3",
    tensors=_FUSED_MLP | _layer({"self_attn.qkv_proj": "attn_qkv"} | {f"self_attn.{x}_proj": None for x in "qkv"}),
    rules=(rules.HEADS, rules.fractional_rope(1.0), ROPE, rules.PHI3_LENGTHS),
)
GLM = _variant(_SILU_DECODER, "chatglm", "glm", tensors=_FUSED_MLP, rules=(rules.fractional_rope(0.5), *_DECODER.rules))
GLM4 = _variant(
    GLM, "glm4", "glm4",
    tensors=_layer({"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}),
    rules=(*GLM.rules, SECTIONS), transforms=((r"\.[qk]_proj\.", transforms.MROPE_HALVES),),
)

GPT_OSS = _variant(
    _DECODER, "gpt-oss", "gpt_oss",
    tensors=_experts(router="router") | _layer({
        "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        "self_attn.sinks": "attn_sinks.weight", "post_attention_layernorm": "post_attention_norm",
    }),
    keys=_EXPERT_KEYS, rules=(*_DECODER.rules, rules.sliding_window(2), rules.GPT_OSS_SETTINGS),
    transforms=((r"gate_up_proj", transforms.ALTERNATE_GATE_AND_UP), (r"experts\.\w+_proj$", transforms.TRANSPOSE)),
)

GPT2 = Architecture(
    "gpt2", "gpt2",
    tensors={
        "transformer.wte": "token_embd", "transformer.wpe": "position_embd", "transformer.ln_f": "output_norm",
        "lm_head": "output",
        **_layer({
            "ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down",
        }, model="transformer.h.{}."),
    },
    keys={
        "n_layer": "block_count", "n_positions": "context_length", "n_embd": "embedding_length",
        "n_head": "attention.head_count", "layer_norm_epsilon": "attention.layer_norm_epsilon",
    },
    defaults={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    rules=(rules.GPT2_WIDTH,),
    transforms=((r"\.c_\w+\.weight", transforms.TRANSPOSE),),
)


def _t5_layer(names: Mapping[str, str]) -> dict[str, Any]:
    return _layer(names, model="encoder.block.{}.layer.", file="enc.blk.{}.")


T5_ENCODER = Architecture(
    "t5encoder", "t5", model_class="T5EncoderModel",
    tensors={
        "shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm",
        **_t5_layer({
            "0.layer_norm": "attn_norm", "0.SelfAttention.relative_attention_bias": "attn_rel_b",
            **{f"0.SelfAttention.{x}": f"attn_{x}" for x in "qkvo"},
            "1.layer_norm": "ffn_norm", "1.DenseReluDense.wo": "ffn_down", "1.DenseReluDense.wi_0": "ffn_gate",
            "1.DenseReluDense.wi_1": "ffn_up", "1.DenseReluDense.wi": "ffn_up",
        }),
    },
    keys={
        "num_layers": "block_count", "d_model": "embedding_length", "d_ff": "feed_forward_length",
        "num_heads": "attention.head_count", "d_kv": "attention.key_length",
        "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
        "relative_attention_num_buckets": "attention.relative_buckets_count",
    },
    defaults={"relative_attention_max_distance": 128},
    rules=(rules.T5_SETTINGS,),
)
UNGATED_T5_ENCODER = _variant(
    T5_ENCODER, "t5encoder", "t5", tensors=_t5_layer({"1.DenseReluDense.wi": "ffn_up"}),
    when=lambda header: "enc.blk.0.ffn_gate.weight" not in header.shapes,
)
UMT5_ENCODER = _variant(
    T5_ENCODER, "t5encoder", "umt5", model_class="UMT5EncoderModel",
    when=lambda header: "enc.blk.1.attn_rel_b.weight" in header.shapes,
)
UNGATED_UMT5_ENCODER = _variant(
    UNGATED_T5_ENCODER, "t5encoder", "umt5", model_class="UMT5EncoderModel",
    when=lambda header: UNGATED_T5_ENCODER.when(header) and UMT5_ENCODER.when(header),
)

ARCHITECTURES = [
    LLAMA, MISTRAL, MIXTRAL, INTERNLM2, SMOLLM3, GRANITE, MINICPM, GRANITE_MOE, OLMO, OLMO2, OLMO3, OLMOE,
    QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE, QWEN35, QWEN35_MOE, GEMMA, GEMMA2, GEMMA3, GEMMA3N, GEMMA4,
    PHI3, GLM, GLM4, GPT_OSS, GPT2, T5_ENCODER, UNGATED_T5_ENCODER, UMT5_ENCODER, UNGATED_UMT5_ENCODER,
]
# fmt: on


def architecture_names() -> str:
    return ", ".join(sorted({entry.name for entry in ARCHITECTURES}))


def entry_of_type(model_type: str) -> Architecture | None:
    return next((entry for entry in ARCHITECTURES if entry.model_type == model_type), None)


def entry_for(config: Any) -> Architecture:
    """The record by which this config's model is written."""
    entry = entry_of_type(config.model_type)
    if entry is None:
        raise PackweightError(
            f"the model type {config.model_type!r} has no GGUF architecture; add one with "
            f"packweight.register_architecture. The listed architectures are: {architecture_names()}"
        )
    return entry


def register_architecture(
    name: str,
    model_type: str,
    *,
    like: str,
    tensors: Mapping[str, str | None] | None = None,
    keys: Mapping[str, str | None] | None = None,
) -> None:
    """Reads GGUF files whose `general.architecture` is `name` as the transformers `model_type`.

    Args:
        name: The file's `general.architecture`.
        model_type: transformers' name for it.
        like: The listed architecture that is converted alike: "llama" where llama.cpp permutes the rows of Q and K,
            and "qwen3" where it does not.
        tensors: Further module names, with their GGUF names. None removes a line.
        keys: Further config attributes, as in `{"norm_eps": "attention.layer_norm_epsilon"}`. None removes a line.

    Example:
        >>> names = {"model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm"}
        >>> pw.register_architecture("my_model", "seed_oss", like="qwen3", tensors=names)
    """
    if not isinstance(name, str) or not isinstance(model_type, str):
        raise PackweightError(f"an architecture's name and model_type are strings, not {name!r} and {model_type!r}")
    if not all(isinstance(table, Mapping) for table in (tensors or {}, keys or {})):
        raise PackweightError("tensors= and keys= are dicts from the model's names to the file's")
    base = next((entry for entry in ARCHITECTURES if entry.name == like), None)
    if base is None:
        raise PackweightError(f"like={like!r} is not a listed architecture; they are: {architecture_names()}")
    entry = _variant(base, name, model_type, tensors=tensors or {}, keys=keys or {})
    # The activation is the new model type's own.
    defaults = {attribute: value for attribute, value in base.defaults.items() if attribute != "hidden_act"}
    ARCHITECTURES.append(replace(entry, defaults=defaults))
