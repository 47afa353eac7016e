"""Quantizes to HIGGS. No data is needed; with calibration inputs, errors are fed back as well."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import planar
from packweight.formats.basis import rotate
from packweight.formats.feedback import Calibration, Moments, Round, row_runs
from packweight.formats.higgs import flute
from packweight.formats.higgs.matrix import assemble, pack_indices, pair_grid
from packweight.formats.higgs.settings import SMALLEST_SIZE, Settings
from packweight.formats.host import on_cpu
from packweight.formats.layout import Layout, ceil_div
from packweight.formats.matrix import PackedMatrix
from packweight.native import native_module

_DEFAULTS = Settings()
# A group tries these multiples of its root mean square as its scale. Each lands the values elsewhere on the grid.
_SCALE_FACTORS = (1.0, 0.91, 0.955, 1.045, 1.09, 1.14)
# Float16 scales keep their precision, and weights stay finite, where the largest weight is in this range.
_FLOAT16_PEAKS = (2.0**-10, 2.0**8)
_CHUNK_VALUES = 1 << 18


@on_cpu()
def encode(
    weight: Tensor,
    name: str,
    *,
    p: int = _DEFAULTS.p,
    group_size: int = _DEFAULTS.group_size,
    hadamard_size: int = _DEFAULTS.hadamard_size,
    calibration: Calibration = None,
) -> PackedMatrix:
    """Both sizes are upper limits: the rotation shrinks to divide the row, and the group to fit the rotation.

    `name` may also be "higgs8": 8-bit integers behind the same rotation, for the sensitive layers of a mix.
    """
    layout = layout_for(name, weight.shape[-1], _scale_type(weight), p, group_size, hadamard_size)
    rounder = _IntegerRounder(layout) if name == "higgs8" else _GridRounder(layout)
    matrix = weight.flatten(0, -2)
    codes = torch.empty(len(matrix), layout.row_bytes - layout.header_bytes, dtype=torch.uint8, device="cpu")
    scales = codes.new_empty(len(matrix), layout.scale_count, dtype=rounder.dtype)
    for run, moments in row_runs(calibration, weight.shape, max(1, _CHUNK_VALUES // layout.stored_columns)):
        rows = matrix[run]
        codes[run], scales[run] = (
            _round_rows(rows, rounder) if moments is None else _round_with_feedback(rows, moments, rounder)
        )
    if not (scales.max() * rounder.reach).isfinite():
        raise PackweightError(f"{name} would overflow {rounder.dtype} for this weight; keep the layer dense")
    parts = (codes.view(*weight.shape[:-1], -1), scales.view(*weight.shape[:-1], -1), rounder.table)
    return assemble(layout, *(part.to(weight.device) for part in parts))


def layout_for(
    name: str,
    columns: int,
    scales: str,
    p: int = _DEFAULTS.p,
    group_size: int = _DEFAULTS.group_size,
    hadamard_size: int = _DEFAULTS.hadamard_size,
) -> Layout:
    bits = int(name[-1])
    Settings(bits, p, hadamard_size, group_size).check((*flute.BITS, 8))
    rotation = math.gcd(ceil_div(columns, SMALLEST_SIZE) * SMALLEST_SIZE, hadamard_size)
    return Settings(bits, p, rotation, min(group_size, rotation)).layout(columns, scales)


def common_rotation(name: str, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """A `hadamard_size` for each of a model's layers whose shape FLUTE can store: its files have room for only one."""
    multiple = flute.output_multiple(int(name[-1]))
    inputs = {
        layer: shape[1]
        for layer, shape in shapes.items()
        if len(shape) == 2 and shape[0] % multiple == 0 and shape[1] % SMALLEST_SIZE == 0
    }
    return dict.fromkeys(inputs, math.gcd(_DEFAULTS.hadamard_size, *inputs.values()))


def trained_grid(bits: int, p: int) -> Tensor:
    """The flat table that scripts/train_higgs_grids.py found."""
    grids = json.loads(resources.files(__package__).joinpath("grids.json").read_text())
    return torch.tensor(grids[f"b{bits}_p{p}"], dtype=torch.float32, device="cpu").flatten()


def _scale_type(weight: Tensor) -> str:
    if weight.dtype in (torch.float16, torch.bfloat16):
        return planar.FLOAT_NAMES[weight.dtype]
    peak = max(abs(float(extreme)) for extreme in weight.aminmax())
    return "f16" if peak == 0 or _FLOAT16_PEAKS[0] <= peak <= _FLOAT16_PEAKS[1] else "bf16"


@functools.cache
def _searchable_grid(bits: int, p: int, scales: str) -> tuple[Tensor, Tensor, Any]:
    """The table as it is stored, its pairs, and their native index."""
    table = trained_grid(bits, p).to(planar.FLOAT_TYPES[scales]).float()
    pairs = pair_grid(table, Settings(bits, p).layout(1, scales))
    return table, pairs, native_module("_encoders").Grid(pairs.numpy())


class _GridRounder:
    """Rounds groups of rotated values [n, size] on the CPU. Scales are float32 [n, 1], exact in the layout's type."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.dtype = layout, planar.FLOAT_TYPES[layout.scales]
        self.table, self._points, self._search = _searchable_grid(*Settings.of(layout)[:2], layout.scales)
        self.reach = float(self.table.max())

    def choices(self, groups: Tensor) -> Tensor:
        peaks = groups.abs().amax(dim=1, keepdim=True)
        typical = (groups / peaks.clamp(min=1e-38)).norm(dim=1, keepdim=True) * (peaks / groups.shape[1] ** 0.5)
        # The rotation has no random signs, so a row with an offset keeps an outlier. The last choice reaches it.
        choices = [typical * groups.new_tensor(_SCALE_FACTORS), peaks / self.reach]
        return torch.cat(choices, dim=1).to(self.dtype).float()

    def round(self, groups: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and the best of each group's `choices` of scale."""
        codes = groups.new_empty(len(groups), groups.shape[1] // 2, dtype=torch.uint8)
        scales = groups.new_empty(len(groups))
        self._search.round(groups.contiguous().numpy(), choices.numpy(), scales.numpy(), codes.numpy())
        return codes, scales[:, None]

    def values(self, codes: Tensor) -> Tensor:
        return self._points.index_select(0, codes.flatten().int()).view(len(codes), -1)

    def pack(self, codes: Tensor) -> Tensor:
        return pack_indices(codes, self.layout)


class _IntegerRounder:
    """The same for 8-bit integers."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.dtype = layout, planar.FLOAT_TYPES[layout.scales]
        self.table, self.reach = torch.empty(0, device="cpu"), 127.0

    def choices(self, groups: Tensor) -> Tensor:
        return (groups.abs().amax(dim=1, keepdim=True) / self.reach).to(self.dtype).float()

    def round(self, groups: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        return (groups / choices).nan_to_num_().round_().clamp_(-128, 127).add_(128).to(torch.uint8), choices

    def values(self, codes: Tensor) -> Tensor:
        return codes.float() - 128

    def pack(self, codes: Tensor) -> Tensor:
        return codes


def _rotated(rows: Tensor, layout: Layout) -> Tensor:
    return rotate(F.pad(rows.cpu().float(), (0, layout.stored_columns - layout.columns)), layout.rotation)


def _round_rows(rows: Tensor, rounder: _GridRounder | _IntegerRounder) -> tuple[Tensor, Tensor]:
    groups = _rotated(rows, rounder.layout).reshape(-1, rounder.layout.scale_step)
    codes, scales = rounder.round(groups, rounder.choices(groups))
    return rounder.pack(codes.view(len(rows), -1)), scales.view(len(rows), -1)


def _round_with_feedback(
    weight: Tensor, moments: Moments, rounder: _GridRounder | _IntegerRounder
) -> tuple[Tensor, Tensor]:
    layout = rounder.layout
    codes: list[Tensor] = []
    scales: list[Tensor] = []

    def start_group(_: slice, values: Tensor) -> Round:
        scale = rounder.round(values, rounder.choices(values))[1]
        scales.append(scale)

        def round_pair(_: slice, pair: Tensor) -> Tensor:
            codes.append(rounder.round(pair, scale)[0])
            return (rounder.values(codes[-1]) * scale).to(rounder.dtype).float()

        return round_pair

    feedback = moments.feedback(layout.scale_step, layout.rotation)
    feedback.round(_rotated(weight, layout), range(0, layout.stored_columns, layout.scale_step), start_group, width=2)
    places = feedback.order[:: layout.scale_step].argsort()
    by_group = torch.stack(codes).unflatten(0, (len(places), -1))[places]
    return rounder.pack(by_group.permute(2, 0, 1, 3).flatten(1).contiguous()), torch.cat(scales, dim=1)[:, places]
