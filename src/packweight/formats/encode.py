"""Which encoder writes each format."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.matrix import PackedMatrix

# Each module has `encode(weight, name, *, options...)`, for a finite [out, in] or [experts, out, in] weight.
_ENCODER_MODULES = {
    **dict.fromkeys(GGUF_BLOCKS | FLOAT_BLOCKS, "gguf.encode"),
    **dict.fromkeys(("nf4", "fp4"), "bnb"),
    **dict.fromkeys(("int8", "int4"), "chatglm"),
    **dict.fromkeys(("higgs2", "higgs3", "higgs4"), "higgs.encode"),
    "exl2": "exl2.encode",
}


def format_name(name: str) -> str:
    if not isinstance(name, str) or name.lower() not in _ENCODER_MODULES:
        raise PackweightError(f"unknown format {name!r}; the formats are {', '.join(_ENCODER_MODULES)}")
    return name.lower()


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
