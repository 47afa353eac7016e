"""The integer formats. Those of compressed-tensors are named as its presets are, by the bits of weights and inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats import planar
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.feedback import Calibration
from packweight.formats.format import Format, Options, Shape, layout_bytes
from packweight.formats.integer.encode import Settings, encode_groups
from packweight.formats.integer.groups import Groups, bits_of, layout_of, to_matrix, unify
from packweight.formats.matrix import PackedMatrix, map_bytes, stack_experts

WIDTHS = {f"w{bits}a16": bits for bits in sorted(UINT_WIDTHS)}
_WHOLE_ROW = -1
_GROUP_SIZES = (32, 64, 128, _WHOLE_ROW)  # those that vLLM's kernels take


def encode(
    weight: Tensor,
    name: str,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    calibration: Calibration = None,
) -> PackedMatrix:
    """`group_size` is by default the largest that divides the row, up to 128. -1 gives the row one scale."""
    if type(symmetric) is not bool:
        raise PackweightError(f"the option `symmetric` of {name} is True or False, not {symmetric!r}")
    dtype = weight.dtype if weight.dtype in planar.FLOAT_NAMES else torch.float32
    settings = Settings(WIDTHS[name], _group_size(name, weight.shape[-1], group_size), symmetric, dtype)
    return _joined(name, encode_groups(weight, settings, calibration), weight)


def _group_size(name: str, columns: int, given: object) -> int:
    size = math.gcd(columns, max(_GROUP_SIZES)) if given is None else given
    if given is not None and (type(size) is not int or size not in _GROUP_SIZES):
        raise PackweightError(f"the group_size of {name} is 32, 64, 128, or -1 for whole rows, not {size!r}")
    if size not in _GROUP_SIZES or not isinstance(size, int) or columns % size:
        raise PackweightError(
            f"{name} needs rows that are a multiple of {given or _GROUP_SIZES[0]} values, not {columns}; "
            "give another group_size, or use nf4"
        )
    return columns if size == _WHOLE_ROW else size


def _joined(name: str, experts: list[Groups], weight: Tensor) -> PackedMatrix:
    matrices = [to_matrix(name, groups) for groups in experts]
    return map_bytes(stack_experts(matrices) if weight.dim() == 3 else matrices[0], lambda data: data.to(weight.device))


class IntegerFormat(Format):
    encoder = encode
    scales_rows = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.writable = name in ("w4a16", "w8a16")

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        if weight.dim() == 3:
            return stack_experts([self.encode_like(each, old.expert(index)) for index, each in enumerate(weight)])
        layout = old.layout
        size, dtype = layout.scale_step or layout.columns, planar.FLOAT_TYPES[layout.scales]
        order = old.section("order").long() if layout.ordered and not layout.spare_columns else None
        settings = Settings(bits_of(layout), size, not layout.zero_points, dtype)
        (groups,) = encode_groups(weight if order is None else weight[:, order], settings)
        return _joined(self.name, [replace(groups, order=None if order is None else order.cpu())], weight)

    def unify(self, experts: Sequence[PackedMatrix]) -> list[PackedMatrix] | None:
        return unify(experts)

    def fits(self, columns: int) -> bool:
        return columns % _GROUP_SIZES[0] == 0

    def nbytes(self, shape: Shape, options: Options) -> int:
        size, symmetric = _group_size(self.name, shape[-1], options.get("group_size")), options.get("symmetric", True)
        return layout_bytes(layout_of(self.name, WIDTHS[self.name], shape[-1], size, "f16", not symmetric), shape)

    def model_options(self, shapes: Mapping[str, Shape]) -> dict[str, Options]:
        size = math.gcd(max(_GROUP_SIZES), *(shape[-1] for shape in shapes.values()))
        return {name: {"group_size": size} for name in shapes}


INTEGER_FORMATS = [IntegerFormat(name) for name in (*WIDTHS, "gptq", "awq", "llm_int8")]
