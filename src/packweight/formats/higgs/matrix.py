"""HIGGS's indices, scales and grid, to and from a PackedMatrix.

An index names the values of two neighbouring inputs. With p = 1 it is `first * 2^bits + second`, and the two codes
are held apart in memory, where a table of 2^bits values is quicker to search than one of 4^bits pairs.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from packweight.formats import planar
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix, join_sections

_CHUNK_INDICES = 1 << 19


def _holds_pairs(layout: Layout) -> bool:
    return layout.codes.startswith("pair")


def pair_grid(table: Tensor, layout: Layout) -> Tensor:
    """The values [4^bits, 2] of each index."""
    return table.view(-1, 2) if _holds_pairs(layout) else torch.cartesian_prod(table, table)


def pack_indices(indices: Tensor, layout: Layout) -> Tensor:
    """The planar codes of uint8 indices [out, pairs]."""
    bits = int(layout.codes[-1])

    def pack(rows: Tensor) -> Tensor:
        if _holds_pairs(layout):
            return planar.pack_codes(rows, 2 * bits)
        wide = rows.short()
        return planar.pack_codes((wide >> bits | (wide & 2**bits - 1) << 8).view(torch.uint8), bits)

    return torch.cat([pack(rows) for rows in indices.split(max(1, _CHUNK_INDICES // indices.shape[1]))])


def unpack_indices(matrix: PackedMatrix) -> Tensor:
    """The inverse of pack_indices, for an untiled matrix."""
    bits, codes = int(matrix.layout.codes[-1]), matrix.rows[:, matrix.layout.header_bytes :]
    if _holds_pairs(matrix.layout):
        return planar.unpack_codes(codes, 2 * bits)
    singles = planar.unpack_codes(codes, bits)
    return singles[:, ::2] << bits | singles[:, 1::2]


def assemble(layout: Layout, codes: Tensor, scales: Tensor, table: Tensor) -> PackedMatrix:
    """A matrix or a stack, from planar codes, 16-bit scales and the flat table, which is empty at 8 bits."""
    shared = join_sections(layout, table=table.expand(*codes.shape[:-2], -1))
    return PackedMatrix(layout, planar.join_rows(layout, [scales], codes), shared)


def scales_of(matrix: PackedMatrix) -> Tensor:
    return planar.header_field(matrix, 0, matrix.layout.scale_count, planar.FLOAT_TYPES[matrix.layout.scales])


def table_of(matrix: PackedMatrix) -> Tensor:
    if matrix.shared is None:
        return matrix.rows.new_empty(*matrix.shape[:-2], 0, dtype=torch.float32)
    return matrix.section("table")


def unify(matrices: Sequence[PackedMatrix]) -> list[PackedMatrix] | None:
    """Untiled matrices in one layout, so that they can be stacked as experts, or None if their formats differ.

    FLUTE tunes each expert on its own. The values stay the same, but all will be saved with the first one's template.
    """
    common = replace(matrices[0].layout, scale_step=min(matrix.layout.scale_step for matrix in matrices))
    layouts = {replace(matrix.layout, scale_step=common.scale_step, origin=common.origin) for matrix in matrices}
    if not common.rotation or layouts != {common}:
        return None
    return [
        assemble(
            common,
            matrix.rows[..., matrix.layout.header_bytes :],
            scales_of(matrix).repeat_interleave(matrix.layout.scale_step // common.scale_step, dim=-1),
            table_of(matrix),
        )
        for matrix in matrices
    ]
