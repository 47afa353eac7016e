"""Reference decoders of GGUF's block types, in pure torch for any device. They match libggml bit for bit."""

from collections.abc import Callable

from torch import Tensor

from packweight.formats.gguf import i_quants, k_quants, lookup, simple, ternary

_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    name: getattr(family, name) for family in (simple, k_quants, i_quants, lookup, ternary) for name in family.__all__
}


def decode_blocks(name: str, blocks: Tensor) -> Tensor:
    """uint8 [n, block size] to float32 [n, block values]."""
    return _DECODERS[name](blocks)
