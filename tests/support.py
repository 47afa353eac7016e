"""What tests of every layer share."""

import contextlib
import math
from pathlib import Path
from unittest import mock

import pytest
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


@contextlib.contextmanager
def plain_bitsandbytes():
    """As on a CPU without AVX-512. With it, layers compute in bfloat16, and blocks that cross rows are misread."""
    pytest.importorskip("bitsandbytes")
    operator = torch.ops.bitsandbytes.dequantize_4bit
    decode = operator.default

    def decode_flat(codes, scales, blocksize, kind, shape, dtype):
        return decode(codes, scales, blocksize, kind, (1, math.prod(shape)), dtype).view(shape)

    with (
        mock.patch.object(operator, "default", decode_flat),
        mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=False),
        torch.compiler.set_stance("force_eager"),  # it would compile its kernels for each shape
    ):
        yield
