"""What tests of every layer share."""

from pathlib import Path

import torch

from packweight.formats.registry import FORMATS

DATA = Path(__file__).parent / "data"

# Relative error allowed in a layer's output under precision("exact"), by compute dtype.
EXACT_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FAST_TOLERANCE = 2e-2


def encode(weight, format, **options):
    return FORMATS[format].encode(weight, **options)


def relative_error(got, expected):
    assert got.shape == expected.shape
    expected = expected.detach().double().cpu()
    return float((got.detach().double().cpu() - expected).norm() / expected.norm())
