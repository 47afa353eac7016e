"""EXL2's groups of inputs, and their place in a Layout.

Groups vary in size, but a Layout has one scale step. So a group's scale is repeated for each step that it covers, and
the step notes remember the groups: the bits of `q_scale_max`, and a flag on the first step of each.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import planar
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.layout import Layout, ceil_div
from packweight.formats.matrix import PackedMatrix, join_sections
from packweight.formats.tiling import arrange

SCALE_LEVELS = 16
_LARGEST_STEP = 1024
_STARTS_GROUP = 1 << 16


class Group(NamedTuple):
    bits: int
    size: int


def group_starts(groups: Sequence[Group]) -> list[int]:
    return [0, *itertools.accumulate(group.size for group in groups[:-1])]


def run_blocks(groups: Sequence[Group]) -> list[int]:
    """The blocks of 32 codes at each of UINT_WIDTHS."""
    return [ceil_div(sum(group.size for group in groups if group.bits == bits), 32) for bits in UINT_WIDTHS]


def layout_of(groups: Sequence[Group], columns: int) -> Layout:
    return Layout(
        "exl2",
        "mixed",
        columns,
        scales="squared",
        scale_step=math.gcd(_LARGEST_STEP, *group_starts(groups)),
        rounding="f16",
        ordered=True,
        mixed_bytes=sum(4 * bits * blocks for bits, blocks in zip(UINT_WIDTHS, run_blocks(groups), strict=True)),
    )


def step_units(scale_max: Tensor) -> Tensor:
    """The format rounds this quotient to float16, where it is nearly always subnormal."""
    return (scale_max.float() / SCALE_LEVELS**2).half().float()


def assemble(
    layout: Layout, groups: Sequence[Group], codes: Tensor, scale_codes: Tensor, scale_max: Tensor, order: Tensor
) -> PackedMatrix:
    """A matrix from its planar codes, its scale codes [out, groups] and the float16 largest step of each group."""
    starts = torch.tensor(group_starts(groups), device=codes.device)
    steps = torch.arange(layout.scale_count, device=codes.device) * layout.scale_step
    owner = torch.bucketize(steps, starts, right=True) - 1
    notes = (scale_max.view(torch.int16).int() & 0xFFFF)[owner] | (starts[owner] == steps) * _STARTS_GROUP
    runs = torch.tensor(run_blocks(groups), device=codes.device)
    shared = join_sections(layout, step_units=step_units(scale_max)[owner], runs=runs, order=order, step_notes=notes)
    return PackedMatrix(layout, planar.join_rows(layout, [planar.pack_nibbles(scale_codes[:, owner])], codes), shared)


def recover_groups(matrix: PackedMatrix) -> tuple[list[Group], Tensor, Tensor]:
    """The groups, scale codes and largest steps that an untiled matrix was assembled from."""
    layout, notes = matrix.layout, matrix.section("step_notes")
    first_steps = (notes & _STARTS_GROUP).nonzero()[:, 0]
    edges = [*(first_steps * layout.scale_step).tolist(), layout.columns]
    widths = [
        bits for bits, blocks in zip(UINT_WIDTHS, matrix.section("runs").tolist(), strict=True) for _ in range(blocks)
    ]
    groups = [Group(widths[start // 32], stop - start) for start, stop in itertools.pairwise(edges)]
    scale_codes = planar.unpack_nibbles(matrix.rows[:, : layout.header_bytes])[:, first_steps]
    return groups, scale_codes, notes[first_steps].short().view(torch.float16)


def unify(matrices: Sequence[PackedMatrix]) -> list[PackedMatrix]:
    """The same weights in one common layout, so that they can be stacked as experts. Nothing is lost."""
    layouts = [matrix.layout for matrix in matrices]
    if any(layout.codes != "mixed" or layout.columns != layouts[0].columns for layout in layouts):
        raise PackweightError("only exl2 weights with the same number of inputs can share a layout")
    common = replace(
        layouts[0],
        scale_step=min(layout.scale_step for layout in layouts),
        mixed_bytes=max(layout.mixed_bytes for layout in layouts),
        origin=layouts[0].origin if len({layout.origin for layout in layouts}) == 1 else "{}",
    )
    return [matrix if matrix.layout == common else _relay(matrix, common) for matrix in matrices]


def _relay(matrix: PackedMatrix, layout: Layout) -> PackedMatrix:
    old, matrix = matrix.layout, arrange(matrix, tiled=False)
    steps = torch.arange(layout.scale_count, device=matrix.rows.device) * layout.scale_step
    source = steps // old.scale_step
    header = planar.pack_nibbles(planar.unpack_nibbles(matrix.rows[..., : old.header_bytes])[..., source])
    sections = {name: matrix.section(name) for name in old.sections}
    notes = sections["step_notes"][..., source]
    sections["step_notes"] = notes.where(steps % old.scale_step == 0, notes & ~_STARTS_GROUP)
    sections["step_units"] = sections["step_units"][..., source]
    rows = planar.join_rows(layout, [header], matrix.rows[..., old.header_bytes :])
    return arrange(PackedMatrix(replace(layout, tiled=False), rows, join_sections(layout, **sections)), layout.tiled)
