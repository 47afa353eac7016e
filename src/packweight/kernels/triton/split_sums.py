"""Where a product has too few tiles to fill the device, its sums are split, and a kernel adds the parts in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from packweight.formats.layout import ceil_div
from packweight.kernels.triton.instructions import narrowed
from packweight.kernels.triton.launch import launch

_FEWEST_STEPS = 4
_BLOCK = 512


@triton.jit(do_not_specialize=["splits"])
def _add_parts(
    out: tensor, parts: tensor, bias: tensor, outputs: tensor, out_stride: tensor, splits: tensor, BLOCK: constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + (split * tl.num_programs(0) + token) * outputs + output, output < outputs)
    if bias is not None:
        total += tl.load(bias + output, output < outputs).to(tl.float32)
    tl.store(out + token * out_stride + output, narrowed(total, out.dtype.element_ty), output < outputs)


class SplitSums:
    """A sum of `steps` steps in at most `room` parts. Part i of a token is the row `i * tokens + token` of `target`."""

    def __init__(self, out: Tensor, bias: Tensor | None, steps: int, room: int) -> None:
        self.steps_each = ceil_div(steps, max(1, min(room, steps // _FEWEST_STEPS)))
        self.count = ceil_div(steps, self.steps_each)
        self._out, self._bias = out, bias
        if self.count == 1:
            self.target, self.bias = out, bias
        else:
            self.target, self.bias = out.new_empty(self.count * len(out), out.shape[1], dtype=torch.float32), None

    def finish(self) -> None:
        if self.count > 1:
            out, (tokens, outputs) = self._out, self._out.shape
            grid = (tokens, ceil_div(outputs, _BLOCK), 1)
            launch(_add_parts, grid, out, self.target, self._bias, outputs, out.stride(0), self.count, _BLOCK)
