"""The five tensors that ExLlamaV2 stores for a layer, to and from a PackedMatrix."""

import itertools
import json
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import bit_strings, planar
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.exl2.groups import Group, assemble, layout_of, recover_groups, run_blocks
from packweight.formats.matrix import PackedMatrix

OUTPUT_MULTIPLE = 32
MAX_INPUTS = 1 << 16
_TWO_BIT_ZEROS = 0xAAAAAAAA - 2**32
_DAMAGED = "the layer is damaged, so fetch the checkpoint again"


class Stored(NamedTuple):
    q_weight: Tensor  # int32 [words, padded outputs]
    q_scale: Tensor  # int32 [groups, padded outputs / 8]
    q_scale_max: Tensor  # float16 [groups]
    q_groups: Tensor  # int16: each group's width and first word
    q_invperm: Tensor  # int32 [inputs]: where each input is stored


def from_stored(stored: Stored, outputs: int) -> PackedMatrix:
    """The first `outputs` rows. The tensors' types and shapes are the caller's to check; their values are checked."""
    columns, q_weight = len(stored.q_invperm), stored.q_weight
    groups = _parse_groups(stored.q_groups.tolist(), len(q_weight), columns)
    positions, order = stored.q_invperm.long().sort()
    if not torch.equal(positions, torch.arange(columns, device=positions.device)):
        raise PackweightError(f"its q_invperm is not a permutation of {columns} inputs; {_DAMAGED}")
    if columns % 32:  # half a block of 2-bit codes
        q_weight = F.pad(q_weight, (0, 0, 0, 1), value=_TWO_BIT_ZEROS)
    scale_codes = planar.unpack_nibbles(stored.q_scale.view(torch.uint8)).T
    layout, padding = layout_of(groups, columns), scale_codes[outputs:]
    if padding.any():  # they scale only zeros, but saving gives them back
        kept = padding[:1, :1] if (padding == padding[0, 0]).all() else padding
        layout = replace(layout, origin=json.dumps({"padding_scales": kept.tolist()}, separators=(",", ":")))
    codes = bit_strings.to_planes(q_weight[:, :outputs], run_blocks(groups))
    return assemble(layout, groups, codes, scale_codes[:outputs], stored.q_scale_max, order)


def to_stored(matrix: PackedMatrix) -> Stored:
    """The inverse of from_stored, for an untiled matrix on the CPU."""
    layout = matrix.layout
    groups, scale_codes, scale_max = recover_groups(matrix)
    runs, missing = run_blocks(groups), -len(matrix.rows) % OUTPUT_MULTIPLE
    codes = matrix.rows[:, layout.header_bytes :]
    if missing:
        zeros = [
            planar.pack_codes(codes.new_full((missing, 32 * blocks), 2 ** (bits - 1)), bits)
            for bits, blocks in zip(UINT_WIDTHS, runs, strict=True)
            if blocks
        ]
        padding = torch.cat(zeros, dim=1)
        codes = torch.cat([codes[:, : padding.shape[1]], padding])
        kept = codes.new_tensor(layout.origin_fields().get("padding_scales", 0))
        fits = kept.numel() == 1 or kept.shape == (missing, len(groups))  # rows may have been cut since loading
        scale_codes = F.pad(scale_codes, (0, 0, 0, missing))
        scale_codes[-missing:] = kept if fits else 0
    edges = [0, *itertools.accumulate(group.bits * group.size // 32 for group in groups)]
    table = [(group.bits, start) for group, start in zip(groups, edges[:-1], strict=True)]
    return Stored(
        bit_strings.from_planes(codes, runs)[: edges[-1]],
        planar.pack_nibbles(scale_codes.T).flatten().view(torch.int32).view(len(groups), -1),
        scale_max,
        codes.new_tensor(table, dtype=torch.int16).flatten(),
        matrix.section("order").argsort().int(),
    )


def _parse_groups(table: list[int], word_rows: int, columns: int) -> list[Group]:
    widths, edges = table[::2], [*table[1::2], word_rows]
    if not set(widths) <= set(UINT_WIDTHS) or widths != sorted(widths, reverse=True):
        raise PackweightError(f"the widths in its q_groups are not falling and among {UINT_WIDTHS}; {_DAMAGED}")
    groups = []
    for bits, (start, stop) in zip(widths, itertools.pairwise(edges), strict=True):
        if stop <= start or (bits > 2 and (stop - start) % bits):
            raise PackweightError(f"its q_groups has a {bits}-bit group of {stop - start} words; {_DAMAGED}")
        groups.append(Group(bits, 32 * (stop - start) // bits))
    if edges[0] != 0 or sum(group.size for group in groups) != columns:
        raise PackweightError(f"its q_groups does not cover q_weight with {columns} inputs; {_DAMAGED}")
    return groups
