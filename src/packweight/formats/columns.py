"""Cutting a packed matrix between its inputs. No value changes.

A cut that the stored columns cannot follow keeps a few more of them, as spare columns that multiply zeros.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats import planar
from packweight.formats.blocks import GGUF_BLOCKS, UINT_WIDTHS
from packweight.formats.exl2.groups import Group, assemble, layout_of
from packweight.formats.layout import SCALE_BITS, Layout, ceil_div
from packweight.formats.matrix import PackedMatrix, join_sections

# A block that a cut passes through is held on both sides. That may add this much to a side.
_MOST_SPARE = 1 / 8


def _boundary(layout: Layout) -> int:
    return max(layout.block.values, layout.rotation)


def _covering(layout: Layout, start: int, stop: int) -> tuple[int, int]:
    step = _boundary(layout)
    return start // step * step, ceil_div(stop, step) * step


def cuts_cleanly(layout: Layout, start: int, stop: int) -> bool:
    """Whether these columns are whole blocks, and so an ordinary matrix of the same format."""
    first, last = _covering(layout, start, stop)
    return not layout.ordered and first == start < stop and stop in (last, layout.columns)


def cut_obstacle(matrix: PackedMatrix, start: int, stop: int) -> str | None:
    """Why these columns cannot be a packed matrix of about their share of the bytes, or None if they can."""
    layout = matrix.layout
    if start >= stop:
        return f"it has only {layout.columns} inputs"
    if layout.codes == "mixed":
        if matrix.rows.dim() > 2:
            return "each exl2 expert has its own order of inputs"
        return "its order of inputs is not known on the meta device" if matrix.rows.is_meta else None
    if layout.ordered:
        return "it has been cut inside a block before" if layout.spare_columns else "its groups scatter its inputs"
    first, last = _covering(layout, start, stop)
    has_blocks = layout.codes in GGUF_BLOCKS or layout.scale_step or layout.rotation
    if has_blocks and not cuts_cleanly(layout, start, stop) and last - first > (stop - start) * (1 + _MOST_SPARE):
        unit = "rotation" if layout.rotation else "block"
        inside = start if start > first else stop
        return f"a cut at input {inside} falls inside a {layout.format} {unit} of {_boundary(layout)}"
    return None


def slice_columns(matrix: PackedMatrix, start: int, stop: int) -> PackedMatrix:
    """Inputs `start` to `stop` of an untiled matrix, where there is no obstacle."""
    return (_slice_groups if matrix.layout.codes == "mixed" else _slice_blocks)(matrix, start, stop)


def _slice_blocks(matrix: PackedMatrix, start: int, stop: int) -> PackedMatrix:
    old = matrix.layout
    first, last = _covering(old, start, stop)
    spare = 0 if cuts_cleanly(old, start, stop) else (last - first) - (stop - start)
    layout = replace(
        old,
        columns=stop - start,
        spare_columns=spare,
        ordered=spare > 0,
        scale_step=old.scale_step and math.gcd(old.scale_step, first, last),
        nested_step=old.nested_step and math.gcd(old.nested_step, first, last),
        origin="{}" if old.rotation else old.origin,  # FLUTE's tuning belongs to one shape
    )

    def header_part(offset: int, size: int, old_step: int, new_step: int) -> Tensor:
        """Header fields of `size` bytes, repeated where the cut has shortened their step."""
        sources = [column // old_step for column in range(first, last, new_step)] if old_step else [0]
        places = [offset + size * source + byte for source in sources for byte in range(size)]
        return matrix.rows.index_select(-1, matrix.rows.new_tensor(places, dtype=torch.int64))

    header, scales_at = [], 0
    if old.scales == "nested":
        header = [matrix.rows[..., :4], header_part(4, 4, old.nested_step, layout.nested_step)]
        scales_at = 4 * (1 + old.factor_count)
    header.append(header_part(scales_at, SCALE_BITS[old.scales] // 8, old.scale_step, layout.scale_step))
    fields = torch.cat(header, dim=-1)
    if old.zero_points:
        zero_points = header_part(old.scale_bytes, 1, old.scale_step, layout.scale_step)
        fields = torch.cat([F.pad(fields, (0, layout.scale_bytes - fields.shape[-1])), zero_points], dim=-1)
    begin, end = (old.header_bytes + edge // old.block.values * old.block.size for edge in (first, last))
    rows = torch.cat([F.pad(fields, (0, layout.header_bytes - fields.shape[-1])), matrix.rows[..., begin:end]], dim=-1)
    order = torch.arange(last - first, device=rows.device).roll(start - first).expand(*rows.shape[:-2], -1)
    sections = {name: matrix.section(name) for name in old.sections}
    return PackedMatrix(layout, rows, join_sections(layout, order=order, **sections))


def _slice_groups(matrix: PackedMatrix, start: int, stop: int) -> PackedMatrix:
    """EXL2 scatters neighbouring inputs over its groups. Each group keeps those that are wanted, and its scale."""
    old, order = matrix.layout, matrix.section("order").long()
    runs = matrix.section("runs").tolist()
    widths = order.new_tensor(UINT_WIDTHS).repeat_interleave(32 * order.new_tensor(runs))
    scale_codes = planar.unpack_nibbles(matrix.rows[:, : old.header_bytes])[:, : old.scale_count]
    units = matrix.section("step_units")

    kept = ((order >= start) & (order < stop)).nonzero()[:, 0]
    steps = kept // old.scale_step
    new_scale = F.pad((scale_codes[:, 1:] != scale_codes[:, :-1]).any(0) | (units[1:] != units[:-1]), (1, 0)).cumsum(0)
    counts = (new_scale[steps] * 8 - widths[kept]).unique_consecutive(return_counts=True)[1]
    leaders = kept[counts.cumsum(0) - counts]
    groups = _padded_groups(widths[leaders].tolist(), counts.tolist())

    sizes = counts.new_tensor([group.size for group in groups])
    width = int(sizes.sum())
    places = torch.arange(len(kept), device=kept.device)
    places += ((sizes - counts).cumsum(0) - (sizes - counts)).repeat_interleave(counts)
    new_order = order.new_full((width,), -1).index_copy_(0, places, order[kept] - start)
    new_order[new_order < 0] = torch.arange(stop - start, width, device=order.device)
    # A spare column may hold any code of its width.
    source = leaders.repeat_interleave(sizes).index_copy_(0, places, kept)

    codes, column, offset = [], 0, old.header_bytes
    for bits, blocks in zip(UINT_WIDTHS, runs, strict=True):
        wanted = source[widths[source] == bits] - column
        if len(wanted):
            run = planar.unpack_codes(matrix.rows[:, offset : offset + 4 * bits * blocks], bits)
            codes.append(planar.pack_codes(run[:, wanted], bits))
        column, offset = column + 32 * blocks, offset + 4 * bits * blocks
    layout = replace(layout_of(groups, stop - start), format=old.format, spare_columns=width - (stop - start))
    leading_steps = leaders // old.scale_step
    scale_max = (units[leading_steps] * 256).half()
    return assemble(layout, groups, torch.cat(codes, dim=-1), scale_codes[:, leading_steps], scale_max, new_order)


def _padded_groups(widths: list[int], counts: list[int]) -> list[Group]:
    """A scale serves a multiple of 16 columns, and the groups of one width fill whole blocks."""
    groups, filled = [], 0
    for index, (bits, count) in enumerate(zip(widths, counts, strict=True)):
        multiple = 16 if widths[index + 1 : index + 2] == [bits] else 32
        groups.append(Group(bits, ceil_div(filled + count, multiple) * multiple - filled))
        filled += groups[-1].size
    return groups
