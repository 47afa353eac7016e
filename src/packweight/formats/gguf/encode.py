"""Encoders for GGUF's types."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.formats.decode import STORED_FLOATS
from packweight.formats.feedback import Calibration, row_runs
from packweight.formats.gguf.search import calibrated_blocks, column_weights, nearest_blocks
from packweight.formats.host import on_cpu
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix

# Rows are widened to float32 this many values at a time, which bounds memory and lets an interrupt through.
_SLAB_VALUES = 1 << 21


@on_cpu()
def encode(
    weight: Tensor, name: str, *, importance: Tensor | None = None, calibration: Calibration = None
) -> PackedMatrix:
    """Minimises the squared error of the weights or, with `calibration`, of the layer's output on those inputs.

    `importance` weights the error of each column: [columns], or [experts, columns] for a stack.
    """
    layout = Layout(name, name, weight.shape[-1])
    if name in FLOAT_BLOCKS:
        return PackedMatrix(layout, _float_rows(weight, layout))
    if layout.stored_columns != layout.columns:
        way_out = "q4_0, q5_0 or q8_0, whose blocks hold 32" if layout.columns % 32 == 0 else "nf4, int8 or f16"
        raise PackweightError(
            f"{name} needs rows that are a multiple of {layout.block.values} values, not {layout.columns}; "
            f"use {way_out}"
        )
    if importance is not None and calibration is not None:
        raise PackweightError("pass importance or calibration, not both: calibration includes the importance")
    matrix = weight.flatten(0, -2)
    weights = _checked_weights(importance, math.prod(weight.shape[:-2]), layout.columns)
    rows = torch.empty(len(matrix), layout.row_bytes, dtype=torch.uint8, device="cpu")
    try:
        for run, moments in row_runs(calibration, weight.shape, max(1, _SLAB_VALUES // layout.columns)):
            if moments is None:
                rows[run] = nearest_blocks(name, matrix[run], weights[run.start // weight.shape[-2]])
            else:
                rows[run] = calibrated_blocks(name, matrix[run], moments)
    except OverflowError:
        raise _too_large(weight, name) from None
    return PackedMatrix(layout, rows.view(*weight.shape[:-1], layout.row_bytes).to(weight.device))


def _float_rows(weight: Tensor, layout: Layout) -> Tensor:
    dtype = STORED_FLOATS[layout.codes]
    if weight.numel() and torch.finfo(weight.dtype).max > 2 * torch.finfo(dtype).max:
        low, high = torch.aminmax(weight)
        if math.inf > max(-float(low), float(high)) > torch.finfo(dtype).max:
            raise _too_large(weight, layout.format)
    return F.pad(weight, (0, layout.stored_columns - layout.columns)).to(dtype).contiguous().view(torch.uint8)


def _too_large(weight: Tensor, name: str) -> PackweightError:
    return PackweightError(f"a value of magnitude {float(weight.abs().max()):.3g} is too large for {name}; use bf16")


def _checked_weights(importance: Tensor | None, experts: int, columns: int) -> Tensor:
    if importance is None:
        return torch.ones(columns, device="cpu").expand(experts, -1)
    importance = torch.as_tensor(importance).detach().cpu().double()
    if importance.shape not in ((columns,), (1, columns), (experts, columns)):
        per_expert = f" or [{experts}, {columns}]" if experts > 1 else ""
        raise PackweightError(
            f"importance needs one value for each column, [{columns}]{per_expert}, not {list(importance.shape)}"
        )
    if not (importance.isfinite() & (importance >= 0)).all():
        raise PackweightError("importance must be finite and not negative: it is the mean square of each input")
    return column_weights(importance).expand(experts, -1)
