"""The tiles in which FLUTE stores the index of each pair of inputs. Its limits can be checked without torch."""

from typing import TYPE_CHECKING

from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

BITS = (2, 3, 4)
MAX_GROUP = 256
# The least demanding kernels, by bits. They have tiles of 32 rows.
DEFAULT_TEMPLATES = {2: 8, 3: 8, 4: 32}
_TEMPLATE_COUNTS = {2: 36, 3: 36, 4: 144}


def tile_height(bits: int, template: object) -> int:
    """The stored tensors do not reveal it, and the wrong one shuffles the outputs, so it is never guessed."""
    count = _TEMPLATE_COUNTS[bits]
    if type(template) is int and 0 <= template < count:
        tall = template % (count // 3) < count // 9
        if not (tall and bits == 3):
            return 64 if tall else 32
    raise PackweightError(
        f"template_id {template!r} is not one that FLUTE 0.4 packs {bits}-bit weights with, so the order of the "
        "outputs is unknown; restore the checkpoint's config.json, or quantize the original model again"
    )


def output_multiple(bits: int, height: int = 32) -> int:
    return height * (16 if bits == 3 else 16 // bits)


def unpack(weight: "Tensor", bits: int, height: int) -> "Tensor":
    """The uint8 indices [out, pairs] in FLUTE's int16 `weight`."""
    import torch

    words = weight.view(torch.int32)
    pairs = words.shape[1]
    if bits == 3:  # three words hold five indices each, and their top two bits together make a sixteenth
        first, others = words.tensor_split([len(words) // 3])
        planes = [first.view(-1, height, pairs), *others.view(-1, 2, height, pairs).unbind(1)]
    else:
        planes = [words.view(-1, height, pairs)]
    indices = words.new_empty(len(planes[0]), output_multiple(bits, 1), height, pairs, dtype=torch.uint8)
    for slot in range(indices.shape[1]):
        indices[:, slot] = planes[slot % len(planes)] >> 2 * bits * (slot // len(planes))
    if bits == 3:
        indices[:, 15] = sum((plane >> 30 & 3) << 2 * position for position, plane in enumerate(planes))
    return indices.bitwise_and_(4**bits - 1).view(-1, pairs)


def pack(indices: "Tensor", bits: int, height: int) -> "Tensor":
    """The inverse of unpack."""
    import torch

    pairs = indices.shape[1]
    slots = indices.view(-1, output_multiple(bits, 1), height, pairs).unbind(1)
    planes = indices.new_zeros(3 if bits == 3 else 1, *slots[0].shape, dtype=torch.int32)
    for slot, values in enumerate(slots[:15]):
        planes[slot % len(planes)] |= values.int() << 2 * bits * (slot // len(planes))
    if bits == 3:
        for position, plane in enumerate(planes):
            plane |= (slots[15] >> 2 * position & 3).int() << 30
    return torch.cat([planes[0].flatten(), planes[1:].transpose(0, 1).flatten()]).view(-1, pairs).view(torch.int16)
