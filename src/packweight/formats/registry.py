"""Every format, by name."""

import difflib
from collections.abc import Sequence

from packweight.errors import PackweightError
from packweight.formats.bnb import BitsandbytesFormat
from packweight.formats.chatglm import ChatGlmFormat
from packweight.formats.exl2.format import Exl2Format
from packweight.formats.float8 import Float8Format
from packweight.formats.format import Format
from packweight.formats.gguf.format import GGUF_FORMATS
from packweight.formats.higgs.format import HIGGS_FORMATS
from packweight.formats.integer.format import INTEGER_FORMATS

_FORMATS: list[Format] = [
    *GGUF_FORMATS.values(),
    *map(BitsandbytesFormat, ("nf4", "fp4")),
    *map(ChatGlmFormat, ("int8", "int4")),
    *HIGGS_FORMATS,
    Exl2Format("exl2"),
    *INTEGER_FORMATS,
    Float8Format("fp8"),
]
FORMATS = {format.name: format for format in _FORMATS}


def format_name(name: str, mixes: Sequence[str] = ()) -> str:
    """In lower case. `mixes` are the further names that a caller with a whole model accepts."""
    public = [format for format in _FORMATS if format.public]
    if isinstance(name, str) and name.lower() in (*mixes, *(format.name for format in public)):
        return name.lower()
    formats = [format.name for format in public if format.writable]
    near = difflib.get_close_matches(str(name).lower(), [*formats, *mixes], n=1, cutoff=0.7)
    guess = f" (did you mean {near[0]}?)" if near else ""
    for_models = ", ".join(mix for mix in mixes if mix not in formats) or "mixes such as q4_k_m: see pw.quantize_model"
    raise PackweightError(
        f"unknown format {name!r}{guess}; the formats are {', '.join(formats)}. For a whole model there are also "
        + for_models
    )
