"""Error feedback from row to row. With that from column to column, it is YAQA's rounding (arXiv 2505.22988).

The rows that matter most are rounded first, and the later ones are moved so as to make up for their errors.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.formats.matrix import PackedMatrix
from packweight.tensor import PackedTensor

# Each stage takes this share of every span's rows, so that the encoder still gets many rows at once.
_STAGES = 8
_SHRINKAGE, _DAMPING = 0.1, 0.01


class OutputFeedback:
    """`outputs` [spans, n, n] are the squares along the diagonal of the second moments of the outputs of `weight`."""

    def __init__(self, outputs: Tensor, weight: Tensor) -> None:
        self._weight, (spans, size, _) = weight, outputs.shape
        self._unit = outputs.diagonal(dim1=1, dim2=2).mean().clamp(min=torch.finfo(torch.float32).tiny)
        outputs = outputs / self._unit
        diagonal = outputs.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE).add_(_DAMPING)
        norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square().cpu()
        norms = F.pad(norms, (0, spans * size - len(weight)), value=-1).view(spans, size)
        order = (diagonal * norms).argsort(dim=1, descending=True, stable=True)
        numbers = torch.arange(spans, device="cpu")[:, None]
        ordered = outputs[numbers[..., None], order[:, :, None], order[:, None, :]].double()
        self._root = torch.linalg.cholesky(ordered.flip(1, 2)).flip(1, 2).float()
        self._rows = numbers * size + order  # past the weight's last, they are padding
        self._stages = [slice(start, start + size // _STAGES) for start in range(0, size, size // _STAGES)]

    def costs(self) -> Tensor:
        """Of each row's error, once later rows have made up for what they can."""
        costs = torch.cat([self._root[:, stage, stage].square().sum(dim=2) for stage in self._stages], dim=1)
        return costs.flatten()[self._rows.flatten().argsort()[: len(self._weight)]] * self._unit / (1 + _SHRINKAGE)

    def round(self, encode: Callable[[Tensor], PackedMatrix]) -> PackedMatrix:
        """`encode` takes float32 rows, and gives the same layout and tables each time."""
        weight, pieces, numbers = self._weight.detach().cpu(), [], []
        errors = weight.new_zeros(*self._rows.shape, weight.shape[1], dtype=torch.float32)
        for stage in self._stages:
            is_real = self._rows[:, stage] < len(weight)
            if len(rows := self._rows[:, stage][is_real]):
                pull = self._root[:, : stage.start, stage].mT @ errors[:, : stage.start]
                shifts = torch.linalg.solve_triangular(self._root[:, stage, stage].mT, pull, upper=False)
                pieces.append(encode(weight[rows].float() + shifts[is_real]))
                errors[:, stage][is_real] = weight[rows] - PackedTensor(pieces[-1:], dtype=torch.float32).dequantize()
                numbers.append(rows)
        joined = torch.cat([piece.rows for piece in pieces])[torch.cat(numbers).argsort()]
        return PackedMatrix(pieces[0].layout, joined, pieces[0].shared)
