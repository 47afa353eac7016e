"""Packing and unpacking a model that is in memory."""

from collections.abc import Mapping
from typing import Any, TypeVar, Unpack

from torch import Tensor, nn

from packweight.formats.options import FormatOptions
from packweight.integrations.adoption import adopt
from packweight.quantizer import in_place
from packweight.quantizer.layers import Patterns

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str,
    *,
    bits: float | None = None,
    skip: Patterns = None,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    effort: str | None = None,
    importance: Mapping[str, Tensor] | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    **options: Unpack[FormatOptions],
) -> Model:
    """Packs a model's matrices in place, and returns the model.

    Routers and norms stay dense, and so do the embedding and the head where the format's ecosystem leaves them.

    Args:
        model: Any module.
        format: A format or a mix, such as "q4_k_m" or "nf4".
        bits: With it, "gguf", "higgs" and "exl2" choose each layer's size to fit that average.
        skip: Further parameters that stay dense. A pattern is whole parts of a name, with wildcards ("lm_head",
            "layers.0", "*_proj"), or a compiled regular expression.
        calibration: Text, a text file's path, token ids, "self" for text that the model samples, "none", or a dict of
            each layer's inputs. With `bits` it is "self" by default, and otherwise "none".
        calibration_tokens: How many tokens of that text are used. To a text, the model adds a quarter as many that it
            samples.
        effort: "quick", "normal" or "best". It sets how many tokens that is, and turns calibration on.
        importance: For GGUF's types, the weight of each input, by parameter name.
        tokenizer: For a text. By default it is the one that the model was loaded with.
        seed: Of the text that the model samples.
        options: The format's own, such as `blocksize`.

    Example:
        >>> model = pw.quantize_model(pw.from_pretrained("./model"), "nf4", skip="layers.0")
    """
    given: dict[str, Any] = {"bits": bits, "importance": importance, "skip": skip, **options}
    given |= {"calibration": calibration, "calibration_tokens": calibration_tokens, "tokenizer": tokenizer}
    try:
        return in_place.quantize_model(model, format, seed=seed, effort=effort, **given)
    finally:  # the model runs with the weights that it then has
        if isinstance(model, nn.Module):
            adopt(model)


def dequantize_model(model: Model) -> Model:
    """Decodes every packed weight in place, and returns the model. The weights train unless others in it are frozen.

    Args:
        model: Any module.

    Example:
        >>> model = pw.dequantize_model(pw.from_pretrained("model.gguf"))
    """
    return adopt(in_place.dequantize_model(model))
