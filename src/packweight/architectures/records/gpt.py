"""OpenAI's models."""

from packweight.architectures import rules, transforms
from packweight.architectures.record import Architecture
from packweight.architectures.records.common import DECODER, EXPERT_KEYS, experts, layer, variant

# fmt: off
GPT_OSS = variant(
    DECODER, "gpt-oss", "gpt_oss",
    tensors=experts(router="router") | layer({
        "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        "self_attn.sinks": "attn_sinks.weight", "post_attention_layernorm": "post_attention_norm",
    }),
    keys=EXPERT_KEYS, rules=(*DECODER.rules, rules.sliding_window(2), rules.GPT_OSS_SETTINGS),
    transforms=((r"gate_up_proj", transforms.ALTERNATE_GATE_AND_UP), (r"experts\.\w+_proj$", transforms.TRANSPOSE)),
)

GPT2 = Architecture(
    "gpt2", "gpt2",
    tensors={
        "transformer.wte": "token_embd", "transformer.wpe": "position_embd", "transformer.ln_f": "output_norm",
        "lm_head": "output",
        **layer({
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
# fmt: on

RECORDS = (GPT_OSS, GPT2)
