"""`general.file_type`, the number by which a GGUF file names its mix of types."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

_QUANTIZATION_VERSION = 2

# A type that is no mix by itself has the number of its usual mix.
# fmt: off
_FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10,
    "q3_k_s": 11, "q3_k_m": 12, "q3_k": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q4_k": 15,
    "q5_k_s": 16, "q5_k_m": 17, "q5_k": 17, "q6_k": 18, "iq2_xxs": 19, "iq2_xs": 20, "q2_k_s": 21, "iq3_xs": 22,
    "iq3_xxs": 23, "iq1_s": 24, "iq4_nl": 25, "iq3_s": 26, "iq3_m": 27, "iq2_s": 28, "iq2_m": 29, "iq4_xs": 30,
    "iq1_m": 31, "bf16": 32, "tq1_0": 36, "tq2_0": 37, "mxfp4_moe": 38, "mxfp4": 38, "nvfp4": 39, "q1_0": 40,
}
# fmt: on


def file_type_keys(mix: str) -> dict[str, int]:
    number = {"general.file_type": _FILE_TYPES[mix]} if mix in _FILE_TYPES else {}
    return {"general.quantization_version": _QUANTIZATION_VERSION} | number


def commonest_type(tensors: Iterable[tuple[str, Sequence[int]]]) -> str:
    values: Counter[str] = Counter()
    for name, shape in tensors:
        values[name] += math.prod(shape)
    return max(values, key=values.__getitem__, default="f32")
