"""Python values in the form that GGUF stores them."""

import struct
from typing import Any

import numpy as np

from packweight.checkpoints.gguf.types import ARRAY, NUMBER_CODES, STRING
from packweight.errors import PackweightError

_NUMBER_TYPES = {np.dtype(code): kind for kind, code in NUMBER_CODES.items()}


def pack_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def pack_value(value: Any) -> bytes:
    """The type, then the value. Bytes already have this form, and numpy values keep their type.

    Other numbers get the types that llama.cpp expects: uint32 for an int, int32 for a list of them, and float32.
    """
    if isinstance(value, bytes):
        return value
    kind, data = _typed(value)
    return struct.pack("<I", kind) + data


def _typed(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        return STRING, pack_string(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | list | tuple | np.ndarray):
        kinds, items = zip(*map(_typed, value), strict=True)
        if len(set(kinds)) == 1:
            return ARRAY, struct.pack("<IQ", kinds[0], len(items)) + b"".join(items)
    else:
        numbers = np.asarray(value) if isinstance(value, np.generic | np.ndarray) else _narrowed(np.asarray(value))
        if numbers.dtype in _NUMBER_TYPES and numbers.ndim <= 1:
            kind, data = _NUMBER_TYPES[numbers.dtype], numbers.astype(numbers.dtype.newbyteorder("<")).tobytes()
            return (ARRAY, struct.pack("<IQ", kind, len(numbers)) + data) if numbers.ndim else (kind, data)
    raise PackweightError(f"GGUF cannot hold the value {value!r:.80}; use a number, a string or a list of one of them")


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    if numbers.dtype.kind == "f":
        return numbers.astype(np.float32)
    if numbers.dtype.kind != "i":
        return numbers
    narrow = numbers.astype(np.uint32 if numbers.ndim == 0 and numbers >= 0 else np.int32)
    return narrow if np.array_equal(narrow, numbers) else numbers
