"""How the decoders that the engine runs differ, beyond what their modules show."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    # The layer's norms before and after its mixer, and before and after its feed-forward part.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    final_norm: str = "norm"
    norm_offset: float = 0
    # Which layers `sliding_window` applies to. The other families ignore it, although their caches do not.
    windows: Literal["none", "all", "by_layer_type"] = "none"
    pairs: Literal["halves", "adjacent"] = "halves"  # where the two values lie that RoPE turns together
    # How the rotary module gives each angle: in both halves, twice in a row, once, or as a complex number.
    angles: Literal["halves", "adjacent", "once", "complex"] = "halves"
    rotary_by_layer_type: bool = False
    rotary_only_in_windows: bool = False  # if the model has a window, the layers without one have no RoPE
    scales_late_queries: bool = False  # from `original_max_position_embeddings` on, which the engine does not
    rotary_axes: int = 0  # a position has this many coordinates (M-RoPE)
    gated_attention: bool = False  # each head's queries are followed by its gate
    clips: bool = False  # `clip_qkv` applies
    caps_attention: bool = False  # `attn_logit_softcapping` applies
    clamped_swiglu: bool = False
    sigmoid_router: bool = False
    renormalises: bool = True  # the chosen experts' weights add up to 1, unless the router has a setting for it
    scales_logits: bool = False  # `logits_scaling` applies
    caps_logits: bool = False  # `final_logit_softcapping` applies
    output: str = "MoeModelOutputWithPast"  # the class of its results, where its module has that


_BY_TYPE = Family(windows="by_layer_type")
_GEMMA = _BY_TYPE._replace(
    norms=("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    rotary_by_layer_type=True,
    caps_logits=True,
)
_GLM4 = Family(
    ("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"), pairs="adjacent"
)
_LFM2 = Family(("operator_norm", None, "ffn_norm", None), "embedding_norm", sigmoid_router=True)
_NORMS_AFTER = Family((None, "post_attention_layernorm", None, "post_feedforward_layernorm"))
_QWEN3_NEXT = Family(norm_offset=1, gated_attention=True)

# By transformers' model_type.
FAMILIES = {
    **dict.fromkeys(("llama", "seed_oss"), Family()),
    "ministral3": Family(windows="all", scales_late_queries=True),
    "ernie4_5": Family(pairs="adjacent"),
    "minimax_m2": Family(sigmoid_router=True),
    **dict.fromkeys(("mistral", "mixtral", "phi3", "qwen3_moe"), Family(windows="all")),
    **dict.fromkeys(("ministral", "qwen2", "qwen2_moe", "qwen3", "smollm3"), _BY_TYPE),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _BY_TYPE._replace(rotary_axes=3)),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), Family(rotary_axes=3)),
    "qwen3_next": _QWEN3_NEXT,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_NEXT._replace(rotary_axes=3)),
    "gemma": Family(norm_offset=1),
    "gemma2": _GEMMA._replace(norm_offset=1, rotary_by_layer_type=False, caps_attention=True),
    "gemma3_text": _GEMMA._replace(norm_offset=1),
    "gemma3n_text": _GEMMA,
    "gemma4_text": _GEMMA._replace(output="Gemma4TextModelOutputWithPast"),
    "glm": Family(pairs="adjacent"),
    "glm4": _GLM4,
    "glm4v_text": _GLM4._replace(angles="adjacent", rotary_axes=3),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), Family(sigmoid_router=True)),
    "glm4v_moe_text": Family(sigmoid_router=True, rotary_axes=3),
    "deepseek_v2": Family(pairs="adjacent", angles="complex", renormalises=False),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), Family(scales_logits=True)),
    "gpt_oss": _BY_TYPE._replace(angles="once", clamped_swiglu=True),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "olmo2": _NORMS_AFTER,
    "olmo3": _NORMS_AFTER._replace(windows="by_layer_type", rotary_by_layer_type=True),
    "olmoe": Family(clips=True),
    "exaone4": _NORMS_AFTER._replace(windows="by_layer_type", rotary_only_in_windows=True),
}
# What the engine lacks for the other model types that GGUF files are read as.
LACKING = {
    **dict.fromkeys(("cohere", "cohere2", "gpt2", "olmo", "phi", "starcoder2"), "LayerNorm"),
    "falcon_h1": "layer with both attention and Mamba 2",
    "hunyuan_v1_dense": "norm of queries and keys after RoPE",
    "llama4_text": "chunked attention, or experts whose inputs are weighted",
    "nemotron_h": "layer with only one half, or network without a gate",
}


class Multimodal(NamedTuple):
    """A model around such a decoder that, after the prompt, does only what the decoder and a head do."""

    caps_logits: bool = False  # as its language model's own class would
    blanked: tuple[str, ...] = ()  # the config's names of tokens that it embeds as padding


MULTIMODAL = {
    **dict.fromkeys(("gemma3", "glm4v", "glm4v_moe", "idefics3", "internvl", "lfm2_vl"), Multimodal()),
    **dict.fromkeys(("llava", "llava_next", "mistral3", "smolvlm"), Multimodal()),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Multimodal()),
    "gemma4": Multimodal(caps_logits=True, blanked=("image_token_id", "video_token_id", "audio_token_id")),
}
