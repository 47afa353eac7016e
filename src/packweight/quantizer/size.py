"""How large a checkpoint is, from its headers alone, and sizes as users write them. Needs no torch."""

import math
import re
from collections.abc import Iterable, Mapping

from packweight.checkpoints.base import TensorInfo
from packweight.errors import PackweightError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([KMGT])(I?))?B?", re.ASCII)
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
# Matrices of a block that are not its linear layers: routers, stacked biases, position tables, short convolutions.
_NOT_LINEAR = re.compile(r"bias|ffn_gate_inp|router|(mlp|moe)\.gate\.|shared_expert_gate|attn_rel_b|conv1d")


def byte_count(size: int | str, option: str) -> int:
    """A GB is 10^9 bytes, and a GiB 2^30."""
    if not (found := _SIZE.fullmatch(str(size).upper().strip())):
        raise PackweightError(f"{option} is a number of bytes, or such as 900MB or 4.5GiB, not {size!r:.80}")
    number, prefix, is_binary = found.groups()
    return round(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " "))


def bits_per_weight(tensors: Iterable[TensorInfo]) -> float | None:
    """The stored bits for each value, scales included. None if there are no values."""
    sizes = [(tensor.nbytes, math.prod(tensor.shape)) for tensor in tensors]
    values = sum(count for _, count in sizes)
    return 8 * sum(nbytes for nbytes, _ in sizes) / values if values else None


def block_bits_per_weight(tensors: Mapping[str, TensorInfo]) -> float | None:
    """The average over the blocks' linear layers and experts, which leaves out the embedding and the head."""
    return bits_per_weight(
        tensor
        for name, tensor in tensors.items()
        if len(tensor.shape) >= 2 and _IN_A_BLOCK.search(name) and not _NOT_LINEAR.search(name)
    )
