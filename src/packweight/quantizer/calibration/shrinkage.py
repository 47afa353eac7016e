"""Few samples show correlations that are not there, so the diagonal of their second moments is made to grow.

A few strong factors are real even then. Only what they leave of each input's variance is added, as in a factor model.
"""

import torch
from torch import Tensor

# The share that is added is this much, times a power of the inputs over the samples. It falls more slowly than the
# noise does, since the model's later text will differ from the calibration's.
_SHRINKAGE, _POWER = 2.3, 0.7
_MOST_FACTORS, _SAMPLES_PER_FACTOR, _INPUTS_PER_FACTOR = 64, 32, 8
_ITERATIONS = 2
_LEAST_UNEXPLAINED = 0.01


def shrunk(moments: Tensor, usual: Tensor, samples: int, width: int) -> Tensor:
    """`usual` is the diagonal without its outliers: if they counted, nothing could make up for their columns.

    All spans of an input give the same `width`, so that they keep their proportions.
    """
    share = _SHRINKAGE * (width / samples) ** _POWER
    factors = min(_MOST_FACTORS, samples // _SAMPLES_PER_FACTOR, len(moments) // _INPUTS_PER_FACTOR)
    unexplained = (moments.diagonal() - _explained(moments, usual, factors)).clamp(_LEAST_UNEXPLAINED * usual, usual)
    result = moments / (1 + share)
    result.diagonal().add_(unexplained, alpha=share / (1 + share))
    return result


def _explained(moments: Tensor, usual: Tensor, factors: int) -> Tensor:
    """Each input's variance along the leading directions of the correlations, which subspace iteration finds."""
    scales = usual.rsqrt().nan_to_num(0, 0)[:, None]
    image = torch.randn(len(moments), factors, generator=torch.Generator().manual_seed(0), device="cpu").to(moments)
    for _ in range(_ITERATIONS + 1):
        basis = torch.linalg.qr(image).Q
        image = moments @ (basis * scales) * scales
    strengths, turn = torch.linalg.eigh(basis.T.double() @ image.double())
    # Unrelated inputs have a strength of 1, so anything less is rounding error.
    return ((image.double() @ turn).square() / strengths.clamp(min=1)).sum(dim=1).to(usual) * usual
