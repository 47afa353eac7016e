"""A tiny model of each listed architecture, in sizes that llama.cpp loads, and changes to each field of its config."""

import copy
import dataclasses

import torch
import transformers

import packweight as pw

IDS = torch.randint(3, 60, (1, 40), generator=torch.Generator().manual_seed(0))

_TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_HEADS = _DECODER | {"head_dim": 16}
_WINDOWS = _HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWS | {"query_pre_attn_scalar": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_LINEAR = _DECODER | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
_GROUPED = _ROUTED | {"n_group": 4, "topk_group": 2}
_LATENT = _DECODER | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 24}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_CONVOLUTION = _DECODER | {"layer_types": ["conv", "full_attention"]}
_MAMBA = _DECODER | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
_ENCODER = {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}
_T5 = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 2}

# fmt: off
TINY = {
    **dict.fromkeys(("llama", "granite", "olmo", "olmo2", "qwen2"), _DECODER),
    **dict.fromkeys(("qwen3", "gemma", "glm", "glm4"), _HEADS),
    **dict.fromkeys(("mixtral", "granitemoe"), _DECODER | _LOCAL_EXPERTS),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    **dict.fromkeys(("t5", "umt5"), _T5),
    "bert": _ENCODER,
    "distilbert": _ENCODER | {"hidden_dim": 32},
    "modernbert": _ENCODER | {"num_hidden_layers": 3, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "mistral": _DECODER | {"sliding_window": 24},
    "smollm3": _DECODER | {"num_hidden_layers": 4, "sliding_window": 16},
    "olmo3": _WINDOWS,
    "olmoe": _DECODER | {"num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _DECODER | _SHARED_EXPERT | {"sliding_window": 16},
    "qwen3_moe": _HEADS | _EXPERTS | {"norm_topk_prob": True, "sliding_window": 16},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _SHARED_EXPERT,
    "gemma3n_text": _HEADS | {
        "num_hidden_layers": 22, "num_kv_shared_layers": 2, "sliding_window": 8, "vocab_size_per_layer_input": 60,
        "hidden_size": 16, "intermediate_size": 4096,
    },
    "gemma4_text": _WINDOWS | {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
        "global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64,
        "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16,
    },
    "phi3": _DECODER | {"original_max_position_embeddings": 16},
    "gpt_oss": _WINDOWS | _LOCAL_EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
    **dict.fromkeys(("cohere", "phi", "starcoder2"), _DECODER),
    **dict.fromkeys(("ernie4_5", "hunyuan_v1_dense", "seed_oss"), _HEADS),
    "ministral3": _HEADS | {"rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16, "mscale": 1.0,
        "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3,
    }},
    "llama4_text": _HEADS | _LOCAL_EXPERTS | {
        "num_hidden_layers": 4, "intermediate_size_mlp": 64, "interleave_moe_layer_step": 2,
    },
    "qwen3_next": _LINEAR | _SHARED_EXPERT,
    "deepseek_v2": _LATENT | _ROUTED | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": _LATENT | _GROUPED | {"first_k_dense_replace": 1},
    "glm4_moe_lite": _LATENT | _ROUTED,
    "glm4_moe": _HEADS | _GROUPED,
    "minimax_m2": _HEADS | _LOCAL_EXPERTS,
    "lfm2": _CONVOLUTION | {"block_multiple_of": 32},
    "lfm2_moe": _CONVOLUTION | _EXPERTS | {"num_dense_layers": 1},
    "granitemoeshared": _DECODER | _LOCAL_EXPERTS | {"shared_intermediate_size": 64},
    "granitemoehybrid": _MAMBA | _LOCAL_EXPERTS | {
        "layer_types": ["mamba", "attention"], "shared_intermediate_size": 64, "attention_multiplier": 0.2,
        "position_embedding_type": "rope", "mamba_n_groups": 1,
    },
    "nemotron_h": {key: value for key, value in _HEADS.items() if key != "num_hidden_layers"} | _GROUPED | {
        "hybrid_override_pattern": "M*E", "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2,
        "ssm_state_size": 16, "chunk_size": 16, "moe_shared_expert_intermediate_size": 32,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 32, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "cohere2": _DECODER | {"sliding_window": 8, "layer_types": _WINDOWS["layer_types"]},
    "exaone4": _DECODER | {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    "gpt2": _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64},
}
# fmt: on

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ACTIVATIONS = ["relu", "swish", "gelu_new", "gelu_pytorch_tanh"]


def tiny_config(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(TINY[model_type] | changes))


def random_model(model_type, **changes):
    auto = transformers.AutoModelForTextEncoding if "t5" in model_type else transformers.AutoModelForCausalLM
    auto = transformers.AutoModel if "bert" in model_type else auto
    model = auto.from_config(tiny_config(model_type, **changes), attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
        weight.data = torch.normal(0.5 * (weight.dim() == 1), spread, weight.shape, generator=generator)
        if model_type == "gemma3n_text" and "post_" in name:  # its 22 layers would magnify rounding
            weight.data /= 4
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.2, generator=generator)
    return model


def outputs(model, ids=IDS):
    with torch.no_grad(), pw.precision("exact"):
        result = model(input_ids=ids, use_cache=False, return_dict=True)
    return (result.logits if "logits" in result else result.last_hidden_state)[0]


def changes_of(model_type):
    """Each is one field of the config class with another value. transformers rejects some of them."""
    config = tiny_config(model_type)
    values = {"is_causal": True} | config.to_dict()
    kinds = {field.name: str(field.type) for field in dataclasses.fields(config)} | {"is_causal": "bool"}
    for name, kind in kinds.items():
        value = values.get(name)
        others = _other_ropes(config, value) if name == "rope_parameters" else _other_values(name, kind, value)
        yield from ({name: other} for other in others if other != value)


def _other_values(name, kind, value):
    cleared = [None] if "None" in kind else []
    if "bool" in kind:
        return [not value]
    if name == "feed_forward_proj":
        return ["relu", "gelu", "gated-gelu", "gated-silu"]
    if isinstance(value, str):
        return _ACTIVATIONS if "act" in name else ["other"]
    if isinstance(value, list):
        return [value[::-1], value[:1] * len(value), value[-1:] * len(value)] if value else [[0]]
    if "Literal" in kind:
        return kind.split("'")[1::2]
    if isinstance(value, float) or (value is None and "float" in kind):
        return [0.3, *cleared]
    if isinstance(value, int):
        return [2 * value or 1, *([8] if value > 256 else [value // 2]), *cleared]
    return [8] if "int" in kind else []


def _other_ropes(config, rope):
    if "full_attention" in rope:
        return [rope | {kind: other} for kind in rope for other in _other_ropes(config, rope[kind])]
    head = vars(config).get("head_dim") or 16
    pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
    rising = [1.0 + pair for pair in range(pairs)]
    long = _YARN | {"rope_type": "longrope", "short_factor": [1.5] * pairs, "long_factor": rising}
    others = [
        {"rope_theta": 50.0},
        {"partial_rotary_factor": 0.5},
        {"mrope_section": [1, 1, 0]},
        {"mrope_section": [1, 2, 1]},
        {"factor": 3.0},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        _YARN,
        _YARN | {"attention_factor": 1.5},
        _YARN | {"mscale": 2.0, "mscale_all_dim": 1.0},
        _YARN | {"beta_fast": 0.2, "beta_slow": 0.01},
        _YARN | {"truncate": False},
        _LLAMA3,
        _LLAMA3 | {"low_freq_factor": 0.5},
        long,
        long | {"short_factor": rising},
        long | {"long_factor": [1.5] * pairs},
    ]
    return [rope | other for other in others]
