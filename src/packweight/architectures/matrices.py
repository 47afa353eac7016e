"""Which tensors of a language model's GGUF file may be quantized."""

import re
from collections.abc import Sequence

from packweight.architectures.ollama import is_of_another_model

EMBEDDING, HEAD, LAYER_EMBEDDING = "token_embd.weight", "output.weight", "per_layer_token_embd.weight"
DENSE_LAYERS = ("dense_2.weight", "dense_3.weight")  # they follow EmbeddingGemma's pooling
# Latent attention's projection of the keys, of which a file holds each head's part transposed.
LATENT_KEYS = ".attn_k_b.weight"

# llama.cpp multiplies with these in float32, or not at all.
_NO_MATRIX = re.compile(
    r"_norm\.weight|ffn_gate_inp|position_embd|token_types|(?<!short)conv|attn_rel_b|rel_pos|patch_embd|altup|laurel"
    r"|per_layer_model_proj|time_mix_(first|[wvag]\d|decay_w|lerp)"
)


def is_matrix(name: str, shape: Sequence[int]) -> bool:
    """Whether llama.cpp accepts a quantized tensor under this name."""
    is_weight = name.endswith("weight") and not is_of_another_model(name)
    return is_weight and len(shape) in (2, 3) and shape[-2] > 1 and not _NO_MATRIX.search(name)
