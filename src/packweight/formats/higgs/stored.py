"""The tensors that transformers stores for a FLUTE layer, to and from a PackedMatrix."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packweight.formats.higgs import flute
from packweight.formats.higgs.matrix import assemble, pack_indices, pair_grid, scales_of, table_of, unpack_indices
from packweight.formats.higgs.settings import Settings
from packweight.formats.matrix import PackedMatrix
from packweight.formats.planar import FLOAT_NAMES


def from_stored(fields: Mapping[str, Tensor], settings: Settings, height: int, origin: dict[str, Any]) -> PackedMatrix:
    """With its padded inputs. Types and shapes are the caller's to check. `origin` is kept in the layout."""
    scales, size = fields["scales"], 2**settings.bits
    # transformers labels tables2 float16 even when its bits are bfloat16.
    pairs = fields["tables2"].view(scales.dtype).view(-1, 2)
    line = pairs[:size, 1]
    separable = _same_bits(pairs, torch.cartesian_prod(line, line))
    held = settings._replace(p=1 if separable else 2)

    # The stock quantizer repeats one scale over a whole rotation.
    repeated = scales.view(len(scales), -1, settings.hadamard_size // settings.group_size)
    if _same_bits(repeated, repeated[..., :1].expand_as(repeated)):
        held, scales = held._replace(group_size=settings.hadamard_size), repeated[..., 0].contiguous()

    origin = {**origin, "p": settings.p, "group_size": settings.group_size}
    tables = fields.get("tables")
    if tables is not None and tables.shape == (size,) and not _same_bits(tables, _usual_tables(pairs, settings)):
        origin["tables"] = tables.float().tolist()
    layout = held.layout(fields["weight"].shape[1], FLOAT_NAMES[scales.dtype])
    layout = replace(layout, origin=json.dumps(origin, sort_keys=True, separators=(",", ":")))
    codes = pack_indices(flute.unpack(fields["weight"], settings.bits, height), layout)
    return assemble(layout, codes, scales, line if separable else pairs.flatten())


def to_stored(matrix: PackedMatrix, settings: Settings, height: int) -> dict[str, Tensor]:
    """The inverse of from_stored, for an untiled matrix. tables2 is labelled truly, as transformers' loader needs."""
    layout, scales, size = matrix.layout, scales_of(matrix), 2**settings.bits
    pairs = pair_grid(table_of(matrix), layout).to(scales.dtype)
    tables = layout.origin_fields().get("tables")
    return {
        "weight": flute.pack(unpack_indices(matrix), settings.bits, height),
        "scales": scales.repeat_interleave(layout.scale_step // settings.group_size, dim=1),
        "tables": _usual_tables(pairs, settings) if tables is None else scales.new_tensor(tables),
        "tables2": pairs.view(size, size, 2),
    }


def _usual_tables(pairs: Tensor, settings: Settings) -> Tensor:
    """`tables` is not used to decode. It holds the grid where p = 1, and a placeholder otherwise."""
    size = 2**settings.bits
    return pairs[:size, 1].contiguous() if settings.p == 1 else pairs.new_tensor(range(size))


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first.view(torch.int16), second.view(torch.int16))
