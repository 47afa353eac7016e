"""A tiny model of each family that the engine runs, with settings that make each of its parts count."""

import random

import torch
import transformers
from support import relative_error
from transformers import AutoConfig, AutoModelForCausalLM

import packweight as pw
from packweight.engine.devices import executor_for
from packweight.engine.executor import LanguageModel
from packweight.models.fused.describe import describe, describe_ends

_SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

_SLIDING = {"sliding_window": 5}
_ALTERNATING = {**_SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_SHARED = {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 64}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
_GROUPS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 32}
_GROUPS |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 40}
_LATENT |= {**_GROUPS, "num_key_value_heads": 4, "head_dim": 8}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 40}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_SHARING = {**_SLIDING, "num_hidden_layers": 4, "layer_types": 2 * _ALTERNATING["layer_types"]}
_SHARING |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32}
_SHARING |= {"final_logit_softcapping": 2.0}


def _axes(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": _SLIDING,
    "ministral": _ALTERNATING,
    "mixtral": {**_SLIDING, **_EXPERTS},
    "phi3": {**_SLIDING, "partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen2": {**_ALTERNATING, "use_sliding_window": True},
    "qwen2_moe": _QWEN_SHARED,
    "qwen3": {"head_dim": 20},
    "qwen3_moe": {**_QWEN_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": {**_DELTA, **_QWEN_SHARED},
    "qwen3_5_text": {**_DELTA, **_axes(2, 1, 1, partial_rotary_factor=0.5)},
    "qwen3_5_moe_text": {**_DELTA, **_QWEN_SHARED, **_axes(2, 1, 1, partial_rotary_factor=0.5)},
    "qwen2_vl_text": _axes(2, 2, 4),
    "qwen2_5_vl_text": _axes(2, 2, 4),
    "qwen3_vl_text": _axes(4, 2, 2),
    "qwen3_vl_moe_text": {**_QWEN_EXPERTS, **_axes(4, 2, 2)},
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": _ALTERNATING,
    "gemma3n_text": {**_SHARING, "laurel_rank": 8, "activation_sparsity_pattern": [0.7, 0.0, 0.7, 0.0]},
    "gemma4_text": {**_SHARING, "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "glm4v_text": _axes(2, 1, 1, partial_rotary_factor=0.5),
    "glm4_moe": _GROUPS,
    "glm4v_moe_text": {**_GROUPS, **_axes(2, 1, 1, partial_rotary_factor=0.5)},
    "glm4_moe_lite": {**_LATENT, "rope_interleave": False},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT,
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, **_EXPERTS},
    "granitemoeshared": {**_GRANITE, **_EXPERTS, "shared_intermediate_size": 32},
    "granitemoehybrid": {**_GRANITE, **_EXPERTS, "shared_intermediate_size": 32, "layer_types": ["mamba", "attention"]}
    | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "gpt_oss": {**_ALTERNATING, **_EXPERTS, "swiglu_limit": 0.5, "intermediate_size": 64},
    "lfm2": {**_CONVOLUTION, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {**_CONVOLUTION, **_QWEN_EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "olmo3": _ALTERNATING,
    "exaone4": _ALTERNATING,
    "ministral3": _SLIDING,
    "ernie4_5": {"use_bias": True},
    "minimax_m2": {**_EXPERTS, "partial_rotary_factor": 0.5},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1.0},
}
# Their language models have no class with a head.
WITHOUT_HEAD = {
    "qwen2_vl_text": "Qwen2VLTextModel",
    "qwen2_5_vl_text": "Qwen2_5_VLTextModel",
    "qwen3_vl_text": "Qwen3VLTextModel",
    "qwen3_vl_moe_text": "Qwen3VLMoeTextModel",
    "glm4v_text": "Glm4vTextModel",
    "glm4v_moe_text": "Glm4vMoeTextModel",
}


def packed_model(family="llama", format="f32", device="cpu", **changes):
    config = AutoConfig.for_model(family, **_SIZES | CHANGES.get(family, {}) | changes)
    build = getattr(transformers, WITHOUT_HEAD[family]) if family in WITHOUT_HEAD else AutoModelForCausalLM.from_config
    model = build(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1 or name.endswith("bias"):
            tensor.normal_(std=0.1)
        else:
            tensor += torch.randn_like(tensor) / 4 - 3 * name.endswith("A_log")  # so that states last for some tokens
    return pw.quantize_model(model.to(device), format)


def ordinary(call, *args, **kwargs):
    with pw.fused_step(False):
        return call(*args, **kwargs)


class Driver:
    """Keeps each sequence's tokens, to check each step against the modules."""

    def __init__(self, family, device="cpu", **changes):
        self.family, self.model = family, packed_model(family, device=device, **changes)
        executor = executor_for(describe(self.model.model), self.model.dtype)
        self.engine = LanguageModel(executor, describe_ends(self.model, self.model.model, 0))
        self.tokens = {}

    def new(self):
        sequence = self.engine.executor.sequence()
        self.tokens[sequence] = []
        return sequence

    def feed(self, counts, check=True):
        new = [torch.randint(3, 96, (count,)).tolist() for count in counts.values()]
        positions = [list(range(sequence.length, sequence.length + count)) for sequence, count in counts.items()]
        logits = self.engine.logits(list(counts), new, positions)
        for sequence, tokens, row in zip(counts, new, logits, strict=True):
            self.tokens[sequence] = self.tokens[sequence][: sequence.length - len(tokens)] + tokens
            if check:
                ids = torch.tensor([self.tokens[sequence]], device=logits.device)
                assert relative_error(row, ordinary(self.model, ids, use_cache=False).logits[0, -1]) < 3e-3

    def shuffle(self, rounds, counts):
        """Sequences join, leave, fork and go back."""
        chance, sequences = random.Random(self.family), [self.new()]
        for _ in range(rounds):
            chosen = chance.sample(sequences, chance.randint(1, min(3, len(sequences))))
            self.feed({sequence: chance.choice(counts) for sequence in chosen})
            sequences += [self.new(), chosen[0].fork()]
            self.tokens[sequences[-1]] = self.tokens[chosen[0]]
            wanted = chosen[-1].length - chance.randint(0, min(3, chosen[-1].length))
            reached = chosen[-1].reachable(wanted)
            chosen[-1].roll_back(wanted)
            assert chosen[-1].length == reached <= wanted
            self.feed({chosen[-1]: 1, sequences[-1]: 1})
