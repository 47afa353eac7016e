"""Cohere's Command R and Command A."""

from packweight.architectures import rules
from packweight.architectures.records.common import DECODER, SILU_DECODER, layer_norm_keys, variant

# fmt: off
COMMAND_R = variant(
    SILU_DECODER, "command-r", "cohere", keys=layer_norm_keys("layer_norm_eps") | {"logit_scale": "logit_scale"},
    defaults={"logit_scale": 1.0}, rules=(*DECODER.rules, rules.QK_NORM),
)
COHERE2 = variant(COMMAND_R, "cohere2", "cohere2", rules=(*DECODER.rules, rules.sliding_window(4)))
# fmt: on

RECORDS = (COMMAND_R, COHERE2)
