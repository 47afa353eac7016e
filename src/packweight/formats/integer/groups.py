"""What the integer formats have in common, and its planar form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import bit_strings, planar
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.layout import Layout, ceil_div, step_of_groups
from packweight.formats.matrix import PackedMatrix, join_sections


@dataclass(frozen=True)
class Groups:
    """One matrix. Code j of a row is in group `j // size`, and stands for `(code - zero point) * scale`."""

    bits: int
    columns: int
    size: int
    words: Tensor  # int32 [words, out], see bit_strings.py
    scales: Tensor  # [out, groups], in any of the three float types
    zero_points: Tensor | None = None  # uint8 [out, groups]; without them, 2^(bits - 1)
    order: Tensor | None = None  # code j multiplies input `order[j]`


def layout_of(name: str, bits: int, columns: int, size: int, scales: str, zero_points: bool) -> Layout:
    step = step_of_groups(size, columns, smallest=16)
    return Layout(name, f"uint{bits}", columns, scales, step, zero_points=zero_points)


def in_group_order(groups: Groups, group_of_input: Tensor) -> Groups:
    """Sorts codes that lie in the order of the inputs, as act-order checkpoints have them, by their groups."""
    found, order = group_of_input.long().sort(stable=True)
    places = torch.arange(groups.columns, device=order.device)
    if not torch.equal(found, places // groups.size):
        raise PackweightError(
            f"its g_idx does not deal {groups.columns} inputs into groups of {groups.size}; the checkpoint is damaged"
        )
    if torch.equal(order, places):
        return groups
    codes = bit_strings.unpack(groups.words, groups.bits, groups.bits * order)
    return replace(groups, words=bit_strings.pack(codes, groups.bits), order=order)


def to_matrix(name: str, groups: Groups) -> PackedMatrix:
    bits, zero_points = groups.bits, groups.zero_points
    scale_type = planar.FLOAT_NAMES[groups.scales.dtype]
    layout = layout_of(name, bits, groups.columns, groups.size, scale_type, zero_points is not None)
    layout = replace(layout, ordered=groups.order is not None)
    missing = bits * layout.stored_columns // 32 - len(groups.words)
    words = F.pad(groups.words, (0, 0, 0, missing)) if missing else groups.words
    scales = planar.by_step(groups.scales, layout, groups.size)
    zero_points = None if zero_points is None else planar.by_step(zero_points, layout, groups.size)
    header = planar.header_fields(layout, scales, zero_points)
    rows = planar.join_rows(layout, header, bit_strings.to_planes(words, _one_run(layout)))
    return PackedMatrix(layout, rows, None if groups.order is None else join_sections(layout, order=groups.order))


def from_matrix(matrix: PackedMatrix) -> Groups:
    """Of an untiled matrix. Groups that the layout has split stay so."""
    layout = matrix.layout
    bits, size = bits_of(layout), layout.scale_step or layout.columns
    count = ceil_div(layout.columns, size)
    words = bit_strings.from_planes(matrix.rows[:, layout.header_bytes :].contiguous(), _one_run(layout))
    return Groups(
        bits,
        layout.columns,
        size,
        words[: ceil_div(bits * layout.columns, 32)],
        planar.header_field(matrix, 0, count, planar.FLOAT_TYPES[layout.scales]),
        planar.zero_points(matrix)[:, :count] if layout.zero_points else None,
        matrix.section("order").long() if layout.ordered else None,
    )


def bits_of(layout: Layout) -> int:
    return int(layout.codes.removeprefix("uint"))


def _one_run(layout: Layout) -> list[int]:
    return [layout.stored_columns // 32 * (bits == bits_of(layout)) for bits in UINT_WIDTHS]


def unify(matrices: Sequence[PackedMatrix]) -> list[PackedMatrix]:
    """The same values in one layout: the widest codes, the smallest groups, and whatever else any of them has."""
    layouts = [matrix.layout for matrix in matrices]
    bits = max(map(bits_of, layouts))
    size = math.gcd(*(layout.scale_step for layout in layouts)) or layouts[0].columns
    dtype = planar.FLOAT_TYPES[layouts[0].scales if len({layout.scales for layout in layouts}) == 1 else "f32"]
    has_zero_points = any(layout.zero_points or bits_of(layout) < bits for layout in layouts)
    is_ordered = any(layout.ordered for layout in layouts)

    def convert(old: Groups) -> Groups:
        inputs = torch.arange(old.columns, device=old.words.device)
        sources, words, zero_points = inputs[::size] // old.size, old.words, old.zero_points
        if old.bits < bits:
            words = bit_strings.pack(bit_strings.unpack_all(words, old.bits, old.columns), bits)
        if zero_points is None:
            zero_points = torch.full_like(old.scales, 2 ** (old.bits - 1), dtype=torch.uint8)
        order = (inputs if old.order is None else old.order) if is_ordered else None
        scales = old.scales[:, sources].to(dtype)
        return Groups(
            bits, old.columns, size, words, scales, zero_points[:, sources] if has_zero_points else None, order
        )

    return [to_matrix(matrix.layout.format, convert(from_matrix(matrix))) for matrix in matrices]


def words_of_bytes(codes: Tensor) -> Tensor:
    """The 8-bit string [words, out] of int8 values [out, in]."""
    return (F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % 4)) ^ 0x80).view(torch.int32).T
