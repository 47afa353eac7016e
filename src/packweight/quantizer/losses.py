"""What each candidate format would cost a weight, from a sample of its rows.

The loss grows linearly with each layer's squared error (arXiv 2411.17525), so the layers' losses add up.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from packweight.formats.feedback import Moments
from packweight.formats.format import Choice
from packweight.quantizer.encoding import Statistics, dense, output_feedback
from packweight.quantizer.inventory import Weight
from packweight.quantizer.plan import STATISTICS
from packweight.tensor import PackedTensor

_SAMPLE_ROWS = 32
_SAMPLE_EXPERTS = 4
# From here on, GGUF's types differ in little but their step, which plain rounding tells as well.
_MOST_MEASURED_BITS = 5


class Sensitivities(Statistics, Protocol):
    store: Any


def plain_losses(weight: Weight, tensor: Tensor, candidates: list[Choice], bits: float) -> list[float]:
    """Each candidate's relative squared error."""
    rows = weight.as_matrix(tensor).flatten(0, -2)
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[:_SAMPLE_ROWS]
    error = functools.partial(_relative_error, dense(rows[chosen.to(rows.device)]).float().cpu(), None)
    return _extrapolated(candidates, bits, weight, len(chosen), error) or list(map(error, candidates))


def measured_losses(
    weight: Weight, tensor: Tensor, candidates: list[Choice], bits: float, calibrator: Sensitivities
) -> list[float] | None:
    """In proportion to the KL that each candidate adds. None for a layer that the text does not reach."""
    if (outputs := calibrator.outputs(weight.name)) is None:
        return None
    store, key, kind = calibrator.store, f"losses.{weight.name}", candidates[0].format
    known: dict[str, float] = store[key] if key in store else {}  # noqa: SIM401 (it is no dict)
    samples = functools.cache(
        lambda: _samples(weight.as_matrix(dense(tensor)), outputs, calibrator.moments(weight.name))
    )

    def loss(choice: Choice, is_fed_back: bool = True) -> float:
        if (label := ascii((choice, is_fed_back))) not in known:
            known[label] = sum(
                cost * _relative_error(rows, moments if is_fed_back else None, choice)
                for rows, cost, moments in samples()
            )
        return known[label]

    # Only GGUF's feedback is quick enough to try on many candidates. The others follow the largest one that is tried.
    tried = [choice for choice in candidates if kind.in_gguf and choice.bits(weight.shape) < _MOST_MEASURED_BITS]
    last = tried[-1] if tried else min(candidates, key=lambda choice: abs(choice.bits(weight.shape) - bits))
    losses = _extrapolated(candidates, bits, weight, min(_SAMPLE_ROWS, weight.shape[-2]), loss) or [
        loss(choice) if choice in tried else loss(choice, False) * loss(last) / max(loss(last, False), 1e-30)
        for choice in candidates
    ]
    store[key] = known
    return losses


def _samples(matrix: Tensor, outputs: Tensor, inputs: Any) -> list[tuple[Tensor, float, Moments | None]]:
    """Rows, what a unit of their relative error costs, and their inputs' moments: once, or for a few experts."""
    feedback = output_feedback(matrix, outputs)
    costs = feedback.costs() if feedback else outputs.diagonal(dim1=2, dim2=3).flatten(1)[:, : matrix.shape[-2]]
    costs = costs.flatten() * torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32).square().flatten().cpu()
    if isinstance(inputs, list):
        costs = costs.view(len(inputs), -1)
        shares = costs.sum(dim=1) * costs.new_tensor([each.diagonal().sum() if each else 0 for each in inputs])
        largest, experts = shares.topk(min(_SAMPLE_EXPERTS, len(shares)))
        costs *= (shares.sum() / largest.sum()).nan_to_num()
        parts = [(matrix[e], costs[e], inputs[e]) for e in experts.tolist() if inputs[e]]
    else:
        parts = [(matrix.flatten(0, -2), costs, inputs)]
    count = min(_SAMPLE_ROWS, matrix.shape[-2])
    return [(_by_cost(rows, own, count), float(own.sum()), moments) for rows, own, moments in parts]


def _extrapolated(
    candidates: list[Choice], bits: float, weight: Weight, sampled_rows: int, measure: Callable[[Choice], float]
) -> list[float] | None:
    return candidates[0].format.extrapolated_losses(candidates, bits, weight.shape[-2], sampled_rows, measure)


def _by_cost(rows: Tensor, costs: Tensor, count: int) -> Tensor:
    """Each row comes up in proportion to its cost."""
    bounds = costs.double().cumsum(dim=0)
    marks = (torch.arange(count, device="cpu") + 0.5) / count * bounds[-1]
    return rows[torch.searchsorted(bounds, marks).to(rows.device)].float().cpu()


def _relative_error(rows: Tensor, moments: Moments | None, choice: Choice) -> float:
    """The mean over the rows, scaled to unit length. With `moments`, it is that of the outputs, after feedback."""
    options = {key: value for key, value in choice.options.items() if key not in STATISTICS}
    options |= {"calibration": moments} if moments and choice.format.takes_calibration else {}
    errors = PackedTensor([choice.format.encode(rows, **options)], dtype=rows.dtype).dequantize() - rows
    errors /= rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
    if moments is None:
        return float(errors.square().sum()) / len(rows)
    pieces = zip(errors.split(list(map(len, moments.spans)), dim=1), moments.spans, strict=True)
    return sum(float((piece @ span * piece).sum()) for piece, span in pieces) / len(rows)
