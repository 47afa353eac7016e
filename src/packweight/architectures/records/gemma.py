"""Gemma."""

from packweight.architectures import gemma, rules, transforms
from packweight.architectures.records.common import DECODER, NORMS_AFTER, layer, variant
from packweight.architectures.rope import rope_by_layer_type

# fmt: off
GEMMA = variant(DECODER, "gemma", "gemma", transforms=((r"norm\.weight", transforms.PLUS_ONE),))
GEMMA2 = variant(
    GEMMA, "gemma2", "gemma2", tensors=NORMS_AFTER | layer({"pre_feedforward_layernorm": "ffn_norm"}),
    keys={"attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "final_logit_softcapping"},
    defaults={"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    rules=(*GEMMA.rules, rules.sliding_window(2, default=4096), rules.query_scale(layers_of_27b=46), rules.SOFTCAP),
)
GEMMA3 = variant(
    GEMMA2, "gemma3", "gemma3_text", keys={"attn_logit_softcapping": None},
    defaults={"attn_logit_softcapping": None, "final_logit_softcapping": None},
    rules=(
        rules.HEADS, rules.BIASES, rope_by_layer_type(sliding_base=10000.0),
        rules.sliding_window(6), rules.query_scale(layers_of_27b=62),
    ),
)
_LAYER_INPUTS = {
    "model.embed_tokens_per_layer": "per_layer_token_embd", "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **layer({
        "per_layer_input_gate": "inp_gate", "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm",
    }),
}
_LAYER_EMBEDDING = (r"embed_tokens_per_layer", transforms.WHOLE_VOCABULARY)
GEMMA3N = variant(
    GEMMA3, "gemma3n", "gemma3n_text",
    tensors={
        **_LAYER_INPUTS,
        "model.altup_projections.{}": "altup_proj.{}", "model.altup_unembed_projections.{}": "altup_unembd_proj.{}",
        **layer({
            "altup.correct_output_scale": "altup_correct_scale.weight", "altup.correction_coefs": "altup_correct_coef",
            "altup.prediction_coefs": "altup_predict_coef", "altup.modality_router": "altup_router",
            "altup.router_norm": "altup_router_norm", "laurel.linear_left": "laurel_l",
            "laurel.linear_right": "laurel_r", "laurel.post_laurel_norm": "laurel_post_norm",
        }),
    },
    keys={"intermediate_size": None}, defaults={"final_logit_softcapping": 30.0, "altup_correct_scale": True},
    transforms=(_LAYER_EMBEDDING,),
    rules=(
        rules.HEADS, rules.BIASES, rope_by_layer_type(sliding_base=10000.0), rules.sliding_window(5, stated=True),
        gemma.LAYER_INPUTS, gemma.ALTUP,
    ),
)
GEMMA4 = variant(
    GEMMA3, "gemma4", "gemma4_text",
    tensors=_LAYER_INPUTS | layer({
        "layer_scalar": "layer_output_scale.weight", "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        "experts.down_proj": "ffn_down_exps.weight", "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1", "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }),
    keys={"intermediate_size": None}, transforms=(_LAYER_EMBEDDING,),
    rules=(
        rules.BIASES, rules.sliding_window(6, stated=True), gemma.SIZES_BY_LAYER, gemma.PROPORTIONAL_ROPE,
        gemma.LAYER_INPUTS, gemma.OPTIONAL_EXPERTS, gemma.LOGIT_CAP,
    ),
)
# fmt: on

RECORDS = (GEMMA, GEMMA2, GEMMA3, GEMMA3N, GEMMA4)
