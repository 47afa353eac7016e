"""How the Llama-like families differ, beyond what their modules show."""

from typing import NamedTuple


class Family(NamedTuple):
    # The layer's norms before and after attention, and before and after the feed-forward network.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    norm_offset: float = 0
    adjacent_pairs: bool = False
    rotary_by_layer_type: bool = False
    rotary_repeats: bool = True  # its rotary module gives each angle twice
    slides: bool = False  # without `layer_types`, `sliding_window` applies to every layer
    clamped_swiglu: bool = False


_GEMMA_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)

# By transformers' model_type.
FAMILIES = {
    **dict.fromkeys(("llama", "granite", "granitemoe", "olmoe", "qwen2", "qwen2_moe", "qwen3", "smollm3"), Family()),
    **dict.fromkeys(("mistral", "mixtral", "phi3", "qwen3_moe"), Family(slides=True)),
    "gemma": Family(norm_offset=1),
    "gemma2": Family(_GEMMA_NORMS, norm_offset=1),
    "gemma3_text": Family(_GEMMA_NORMS, norm_offset=1, rotary_by_layer_type=True),
    "glm": Family(adjacent_pairs=True),
    "glm4": Family(
        ("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"),
        adjacent_pairs=True,
    ),
    "gpt_oss": Family(rotary_repeats=False, clamped_swiglu=True),
    "olmo2": Family((None, "post_attention_layernorm", None, "post_feedforward_layernorm")),
}
