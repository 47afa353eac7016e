"""GLM."""

from packweight.architectures import rules, transforms
from packweight.architectures.records.common import DECODER, FUSED_MLP, SILU_DECODER, layer, variant
from packweight.architectures.rope import SECTIONS

# fmt: off
GLM = variant(SILU_DECODER, "chatglm", "glm", tensors=FUSED_MLP, rules=(rules.fractional_rope(0.5), *DECODER.rules))
GLM4 = variant(
    GLM, "glm4", "glm4",
    tensors=layer({"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}),
    rules=(*GLM.rules, SECTIONS), transforms=((r"\.[qk]_proj\.", transforms.MROPE_HALVES),),
)
# fmt: on

RECORDS = (GLM, GLM4)
