"""Nemotron-H and Nemotron 3, in which a layer is only one of Mamba 2, attention, a network and experts."""

from typing import Any

from packweight.architectures import routing, rules
from packweight.architectures.header import Header
from packweight.architectures.record import Architecture, Rule, Values
from packweight.architectures.records import mamba
from packweight.architectures.records.common import layer, shared_expert, variant
from packweight.architectures.records.llama import LLAMA


def _read_layers(header: Header, values: Values) -> Values:
    network = "moe" if header.get("expert_count", 0) else "mlp"
    widths, key_heads = map(header.of_each_layer, ("feed_forward_length", "attention.head_count_kv"))
    kinds = [
        network if width else rules.FULL if heads else rules.LINEAR
        for width, heads in zip(widths, key_heads, strict=True)
    ]
    epsilon = header.get("attention.layer_norm_rms_epsilon", None) or header.get("attention.layer_norm_epsilon")
    return {
        "layers_block_type": kinds,
        "layer_norm_epsilon": epsilon,
        "mamba_head_dim": header.get("ssm.inner_size") // values["mamba_num_heads"],
        "use_conv_bias": mamba.has_convolution_bias(header),
    } | ({"intermediate_size": header.get("feed_forward_length")} if "mlp" in kinds else {})


def _write_layers(config: Any) -> Values:
    kinds, widths = config.layers_block_type, {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    return {
        "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
        "attention.head_count_kv": [config.num_key_value_heads if kind == rules.FULL else 0 for kind in kinds],
        "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
        **dict.fromkeys(
            ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"), config.layer_norm_epsilon
        ),
    }


_EXPERT_SIZES = Rule(
    lambda header, values: {
        "moe_shared_expert_intermediate_size": rules.rows_of(header, "ffn_up_shexp.weight"),
        "moe_latent_size": next(
            (shape[0] for name, shape in header.shapes.items() if name.endswith("ffn_latent_down.weight")), None
        ),
    },
    lambda config: {
        "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
        "moe_latent_size": config.moe_latent_size,
    },
)

# fmt: off
NEMOTRON_H = Architecture(
    "nemotron_h", "nemotron_h",
    tensors={
        "model.embeddings": "token_embd", "model.norm_f": "output_norm", "lm_head": "output", **mamba.tensors("mixer"),
        **layer({
            "norm": "attn_norm", "mixer.q_proj": "attn_q", "mixer.k_proj": "attn_k", "mixer.v_proj": "attn_v",
            "mixer.o_proj": "attn_output", "mixer.up_proj": "ffn_up", "mixer.down_proj": "ffn_down",
        }),
    },
    keys={
        "num_hidden_layers": "block_count", "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length", "num_attention_heads": "attention.head_count",
        "conv_kernel": "ssm.conv_kernel", "ssm_state_size": "ssm.state_size", "n_groups": "ssm.group_count",
        "mamba_num_heads": "ssm.time_step_rank",
    },
    defaults={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"},
    rules=(rules.HEADS, rules.BIASES, Rule(_read_layers, _write_layers)),
    transforms=(*LLAMA.transforms, *mamba.transforms_of("mixer", "n_groups")),
    writes=lambda config: "moe" not in config.layers_block_type,
)
NEMOTRON_H_MOE = variant(
    NEMOTRON_H, "nemotron_h_moe", "nemotron_h",
    tensors=shared_expert("mixer.shared_experts") | layer({
        "mixer.gate": "ffn_gate_inp", "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.experts.up_proj": "ffn_up_exps.weight", "mixer.experts.down_proj": "ffn_down_exps.weight",
        "mixer.fc1_latent_proj": "ffn_latent_down", "mixer.fc2_latent_proj": "ffn_latent_up",
    }),
    rules=(*NEMOTRON_H.rules, routing.GROUPED_EXPERTS, rules.EXPERT_WIDTH, _EXPERT_SIZES),
)
# fmt: on

RECORDS = (NEMOTRON_H, NEMOTRON_H_MOE)
