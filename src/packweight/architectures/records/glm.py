"""GLM."""

from packweight.architectures import routing, rules, transforms
from packweight.architectures.records.common import (
    DECODER,
    FUSED_MLP,
    SILU_DECODER,
    experts,
    layer,
    shared_expert,
    variant,
)
from packweight.architectures.rope import SECTIONS

# fmt: off
GLM = variant(SILU_DECODER, "chatglm", "glm", tensors=FUSED_MLP, rules=(rules.fractional_rope(0.5), *DECODER.rules))
GLM4 = variant(
    GLM, "glm4", "glm4",
    tensors=layer({"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}),
    rules=(*GLM.rules, SECTIONS), transforms=((r"\.[qk]_proj\.", transforms.MROPE_HALVES),),
)
GLM4_MOE = variant(
    SILU_DECODER, "glm4moe", "glm4_moe",
    tensors=experts() | shared_expert("mlp.shared_experts") | layer({
        "post_attention_layernorm": "post_attention_norm", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }),
    keys={"moe_intermediate_size": "expert_feed_forward_length"},
    rules=(
        *GLM.rules, rules.QK_NORM, rules.DRAFT_LAYERS, routing.GROUPED_EXPERTS, routing.gating(routing.SIGMOID),
        routing.leading_dense_layers("first_k_dense_replace"),
    ),
)
# fmt: on

RECORDS = (GLM, GLM4, GLM4_MOE)
