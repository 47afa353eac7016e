"""What the records are made from: a plain decoder, and the ways to differ from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packweight.architectures import rules
from packweight.architectures.record import Architecture
from packweight.architectures.rope import ROPE


def variant(base: Architecture, name: str, model_type: str, **changes: Any) -> Architecture:
    """Tables are merged with the base's, where None removes a line. Other fields are replaced."""
    for table in ("tensors", "keys"):
        merged = {**getattr(base, table), **changes.get(table, {})}
        # The changes come first, so that they win where two of the model's names share a GGUF name.
        changes[table] = {key: merged[key] for key in (*changes.get(table, {}), *merged) if merged[key] is not None}
    changes["defaults"] = {**base.defaults, **changes.get("defaults", {})}
    changes.setdefault("when", lambda header: True)
    changes.setdefault("writes", lambda config: True)
    return replace(base, name=name, model_type=model_type, **changes)


def layer(names: Mapping[str, Any], model: str = "model.layers.{}.", file: str = "blk.{}.") -> dict[str, Any]:
    def stored(name: Any) -> Any:
        return tuple(map(stored, name)) if isinstance(name, tuple) else name and file + name

    return {model + name: stored(target) for name, target in names.items()}


def experts(block: str = "mlp", router: str = "gate") -> dict[str, Any]:
    return layer(
        {
            f"{block}.{router}": "ffn_gate_inp",
            f"{block}.experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
            f"{block}.experts.down_proj": "ffn_down_exps.weight",
        }
    )


def shared_expert(module: str) -> dict[str, Any]:
    return layer({f"{module}.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")})


def layer_norm_keys(epsilon: str) -> dict[str, str | None]:
    """For a model with LayerNorm in place of RMSNorm, whose config has this name for its epsilon."""
    return {"rms_norm_eps": None, epsilon: "attention.layer_norm_epsilon"}


# fmt: off
DECODER = Architecture(
    "", "",
    tensors={
        "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
        **layer({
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
SILU_DECODER = variant(DECODER, "", "", defaults={"hidden_act": "silu"})
EXPERT_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
NUM_EXPERTS_KEYS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
FUSED_MLP = layer({"mlp.gate_up_proj": "ffn_up", "mlp.gate_proj": None, "mlp.up_proj": None})
NORMS_AFTER = layer({
    "post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm",
})
# fmt: on
