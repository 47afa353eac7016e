"""Which encoder writes each format."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.gguf.search import WRITABLE_TYPES
from packweight.formats.matrix import PackedMatrix

# Each module has `encode(weight, name, *, options...)`, for a finite [out, in] or [experts, out, in] weight.
_ENCODER_MODULES = {
    **dict.fromkeys(GGUF_BLOCKS | FLOAT_BLOCKS, "gguf.encode"),
    **dict.fromkeys(("nf4", "fp4"), "bnb"),
    **dict.fromkeys(("int8", "int4"), "chatglm"),
    **dict.fromkeys(("higgs2", "higgs3", "higgs4"), "higgs.encode"),
    "exl2": "exl2.encode",
}


def format_name(name: str, mixes: Sequence[str] = ()) -> str:
    """In lower case. `mixes` are the further names that a caller with a whole model accepts."""
    if isinstance(name, str) and (name.lower() in _ENCODER_MODULES or name.lower() in mixes):
        return name.lower()
    formats = [each for each in _ENCODER_MODULES if each in WRITABLE_TYPES or each not in GGUF_BLOCKS]
    near = difflib.get_close_matches(str(name).lower(), [*formats, *mixes], n=1, cutoff=0.7)
    guess = f" (did you mean {near[0]}?)" if near else ""
    for_models = ", ".join(mix for mix in mixes if mix not in formats) or "mixes such as q4_k_m: see pw.quantize_model"
    raise PackweightError(
        f"unknown format {name!r}{guess}; the formats are {', '.join(formats)}. For a whole model there are also "
        + for_models
    )


def encode(weight: Tensor, name: str, **options: Any) -> PackedMatrix:
    name = format_name(name)
    encoder: Callable[..., PackedMatrix] = importlib.import_module(
        f"packweight.formats.{_ENCODER_MODULES[name]}"
    ).encode
    known = [p.name for p in inspect.signature(encoder).parameters.values() if p.kind is p.KEYWORD_ONLY]
    for option in options:
        if option not in known:
            raise PackweightError(f"{name} has no option {option!r}; its options are: {', '.join(known) or 'none'}")
    return encoder(weight, name, **options)
