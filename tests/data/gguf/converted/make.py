"""Makes the files of this folder: python make.py LLAMA_CPP_CHECKOUT [NAME...]

Each is a random transformers model, rounded to bfloat16 and written losslessly by llama.cpp's converter, without a
vocabulary. expected.safetensors holds the outputs of the source models in float32.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
SHARED = {**EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 16}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
LINEAR = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
LAYERED = {
    "head_dim": 8,
    "sliding_window": 5,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 48,
}
GEMMA4_EXPERTS = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 8,
}
T5 = {"vocab_size": 48, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 2}
MINICPM = {"attention_multiplier": 8**-0.5, "embedding_multiplier": 3, "residual_multiplier": 0.5, "logits_scaling": 2}
# Families without a class in transformers: what their config.json says in place of that of the class that equals them.
RELABELLED = {
    "internlm2": {"architectures": ["InternLM2ForCausalLM"]},
    "minicpm": {"architectures": ["MiniCPMForCausalLM"], "scale_emb": 3, "scale_depth": 0.5**0.5, "dim_model_base": 16},
}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "routed_scaling_factor": 1.5}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 16, "first_k_dense_replace": 1}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 12}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "logits_scaling": 3.0}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 3, "shared_intermediate_size": 16}
HYBRID = MAMBA | GRANITE_EXPERTS | {"mamba_n_groups": 1, "layer_types": ["mamba", "attention"]}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8}
NEMOTRON |= {"num_hidden_layers": 3}
# Powers of two, so that the converter's products are still bfloat16 values.
FALCON = {"embedding_multiplier": 4.0, "lm_head_multiplier": 0.5, "key_multiplier": 0.25, "mlp_multipliers": [0.5, 2.0]}
FALCON |= {"attention_in_multiplier": 2.0, "attention_out_multiplier": 0.5, "ssm_in_multiplier": 0.5}
FALCON |= {"ssm_out_multiplier": 2.0, "ssm_multipliers": [0.5, 2.0, 1.0, 4.0, 0.25], "head_dim": 16}
FALCON |= MAMBA | {"mamba_d_ssm": 48, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
# What the published config.json files say, and transformers no longer writes. None removes a setting.
RELABELLED |= {
    "cohere2": {"rotary_pct": 1.0},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "granite_attention": {"layer_types": ["attention"] * 2},
    "granitehybrid": {"layer_types": ["mamba", "attention"]},
    "granitehybrid_dense": {"layer_types": ["mamba", "attention"]},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid"},
    "nemotron_h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}
    | dict.fromkeys(("layers_block_type", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")),
}


def rope(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 300.0, **parameters}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=16)
LLAMA3 = rope("llama3", factor=6.0, low_freq_factor=1.5, high_freq_factor=3.0, original_max_position_embeddings=50)
LONG = rope("longrope", short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 3.0, 7.0], partial_rotary_factor=0.75)

# name: (model type, config, options of the converter)
CASES = {
    "llama_fused": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}, {"fuse_qkv": True}),
    "mistral": ("mistral", {"head_dim": 16, "rope_parameters": rope("linear", factor=2.0)}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {}),
    "granite": ("granite", {"attention_multiplier": 0.2, "embedding_multiplier": 2.0, "logits_scaling": 3.0}, {}),
    "olmo": ("olmo", {"clip_qkv": 1.5}, {}),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"full_attention": YARN, "sliding_attention": rope("default")},
        },
        {},
    ),
    "olmoe": ("olmoe", EXPERTS, {}),
    "qwen2moe": ("qwen2_moe", SHARED, {}),
    "qwen3_yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}, {}),
    "qwen35": ("qwen3_5_text", LINEAR, {}),
    "qwen35moe": ("qwen3_5_moe_text", LINEAR | SHARED, {"fuse_gate_up_exps": True, "fuse_qkv": True}),
    "gemma": ("gemma", {"head_dim": 16}, {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}, {}),
    "gemma3n": ("gemma3n_text", LAYERED | {"laurel_rank": 4, "activation_sparsity_pattern": [0.7, 0.95, 0.0, 0.0]}, {}),
    "gemma4": (
        "gemma4_text",
        LAYERED | {"global_head_dim": 16, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0},
        {"fuse_qkv": True},
    ),
    "gemma4_experts": ("gemma4_text", GEMMA4_EXPERTS, {}),
    "internlm2": ("llama", {}, {}),
    "minicpm": ("granite", MINICPM, {}),
    "phi3_longrope": ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONG}, {}),
    "glm": ("glm", {"head_dim": 8, "rms_norm_eps": 1e-5}, {}),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}},
        {},
    ),
    "llama4": (
        "llama4_text",
        {"num_hidden_layers": 4, "head_dim": 8, "interleave_moe_layer_step": 2, "num_local_experts": 3}
        | {"intermediate_size": 8, "intermediate_size_mlp": 32, "rope_parameters": LLAMA3},
        {},
    ),
    "qwen3next": ("qwen3_next", LINEAR | SHARED | {"rope_parameters": rope("default")}, {}),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | ROUTED | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
        {},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | GROUPED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        {},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | ROUTED, {}),
    "glm4moe": ("glm4_moe", GROUPED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}, {}),
    "minimax_m2": (
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2},
        {},
    ),
    "lfm2": ("lfm2", CONVOLUTION | {"block_multiple_of": 8}, {}),
    "lfm2moe": ("lfm2_moe", CONVOLUTION | EXPERTS | {"moe_intermediate_size": 8, "num_dense_layers": 1}, {}),
    "granitemoe_shared": ("granitemoeshared", GRANITE_EXPERTS, {}),
    "granitehybrid": ("granitemoehybrid", HYBRID, {}),
    "granitehybrid_dense": ("granitemoehybrid", HYBRID | NO_EXPERTS | {"shared_intermediate_size": 32}, {}),
    "granite_attention": (
        "granitemoehybrid",
        HYBRID
        | NO_EXPERTS
        | {"shared_intermediate_size": 32, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
        {},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-"}, {}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | GROUPED
        | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 16, "moe_latent_size": 16},
        {},
    ),
    "falcon_h1": ("falcon_h1", FALCON, {}),
    "command_r": ("cohere", {"use_qk_norm": True}, {}),
    "cohere2": ("cohere2", {"num_hidden_layers": 4, "sliding_window": 5}, {}),
    "phi2": ("phi", {"num_key_value_heads": 4, "intermediate_size": 128}, {"fuse_qkv": True}),
    "starcoder2": ("starcoder2", {}, {}),
    "exaone4": (
        "exaone4",
        {"sliding_window": None, "layer_types": ["full_attention"] * 2, "rope_parameters": LLAMA3},
        {},
    ),
    "ernie4_5": ("ernie4_5", {"head_dim": 16}, {}),
    "hunyuan_dense": (
        "hunyuan_v1_dense",
        {"head_dim": 16, "max_position_embeddings": 32768}
        | {"rope_parameters": rope("dynamic", rope_theta=1e4, alpha=1000.0, factor=1.0)},
        {},
    ),
    "seed_oss": ("seed_oss", {"head_dim": 16}, {}),
    "t5": ("t5", {"feed_forward_proj": "gated-gelu"}, {}),
    "t5_relu": ("t5", {}, {}),
    "umt5": ("umt5", {}, {}),
}


def random_model(model_type, settings):
    torch.manual_seed(0)
    if model_type.endswith("t5"):
        model = transformers.AutoModelForTextEncoding.from_config(
            transformers.AutoConfig.for_model(model_type, **T5 | settings)
        )
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **SIZES | settings)
        )
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith(("layer_scalar", "_bias"))]
    for parameter in [*model.parameters(), *scalars]:
        centre, spread = (0, 0.2) if parameter.dim() > 1 else (0.5, 0.3)
        parameter.data = torch.normal(centre, spread, parameter.shape).bfloat16().float()
    return model.eval()


def fused_as_in_internlm2(model):
    """One matrix holds, for each key head, its queries, its key and its value."""
    state, heads = model.state_dict(), model.config.num_key_value_heads
    for layer in (f"model.layers.{number}" for number in range(model.config.num_hidden_layers)):
        pieces = [state.pop(f"{layer}.self_attn.{x}_proj.weight").unflatten(0, (heads, -1)) for x in "qkv"]
        state[f"{layer}.attention.wqkv.weight"] = torch.cat(pieces, dim=1).flatten(0, 1)
    return state


def convert(model, path, options):
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text()) | RELABELLED.get(path.stem, {})
        removed = [name for name, value in RELABELLED.get(path.stem, {}).items() if value is None]
        config = {name: value for name, value in config.items() if name not in removed}
        Path(folder, "config.json").write_text(json.dumps(config))
        # Gemma's converter cuts the embedding to the size of the vocabulary.
        vocabulary = {str(number): number for number in range(config["vocab_size"])}
        Path(folder, "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
        if path.stem == "internlm2":
            save_file(fused_as_in_internlm2(model), Path(folder, "model.safetensors"))
        if removed:  # the converter would have transformers fill them in again
            options = options | {"hparams": config}
        base = conversion.get_model_class(config["architectures"][0].replace("UMT5Encoder", "T5Encoder"))
        base = getattr(base, "Ministral3Model", base)  # Mistral 3's class only hands over to this one

        class WithoutVocabulary(base):
            model_arch = base.model_arch
            no_mtp = True

            def set_vocab(self):
                self.gguf_writer.add_tokenizer_model("none")

        WithoutVocabulary(Path(folder), gguf.LlamaFileType.MOSTLY_BF16, path, model_name=path.stem, **options).write()


def main(llama_cpp, *names):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    expected = load_file(HERE / "expected.safetensors") if names else {}
    expected["input_ids"] = torch.randint(3, 48, (1, 24), generator=torch.Generator().manual_seed(0))
    for name in names or CASES:
        model_type, settings, options = CASES[name]
        model = random_model(model_type, settings)
        with torch.no_grad():
            expected[name] = model(expected["input_ids"])[0][:, -8:].clone()
        convert(model, HERE / f"{name}.gguf", options)
        save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
