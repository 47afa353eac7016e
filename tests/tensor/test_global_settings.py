"""torch's default device, default dtype and autocast change no packed byte."""

import contextlib

import pytest
import torch

import packweight as pw
from packweight.kernels import reference
from packweight.tensor.parts import flatten
from packweight.tensor.shares import share_of


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@pytest.mark.parametrize("format", ["iq4_nl", "nf4", "int4", "higgs4", "exl2"])
@pytest.mark.parametrize(
    "setting",
    [lambda: torch.device("meta"), lambda: torch.autocast("cpu"), lambda: default_dtype(torch.bfloat16)],
    ids=["device", "autocast", "dtype"],
)
def test_quantizing_cutting_saving_and_decoding(format, setting, tmp_path):
    dense, path = torch.randn(128, 128).half(), tmp_path / ("a.gguf" if format == "iq4_nl" else "a")
    options = {} if format in ("nf4", "int4") else {"calibration": torch.randn(200, 128)}
    options |= {"hadamard_size": 64} if format == "higgs4" else {}

    def results():
        weight = pw.quantize(dense, format, **options)
        pw.save({"a.weight": weight}, path)
        parts = [*weight.parts, *share_of(weight, 1, 1, 2).parts, *pw.load(path)["a.weight"].parts]
        return [*flatten(parts)[0], reference.dequantize(weight.parts[0], torch.float32)]

    with setting():
        got = results()
    torch.testing.assert_close(got, results(), rtol=0, atol=0)
