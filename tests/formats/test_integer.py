"""Bit strings, and the encoders of w4a16, w8a16 and fp8."""

import pytest
import torch
from integer_folders import bit_strings as plain_bit_strings
from support import encode, relative_error

import packweight as pw
from packweight.formats import bit_strings
from packweight.formats.decode import decode
from packweight.formats.registry import FORMATS


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_bit_strings(bits):
    codes = torch.randint(2**bits, (75, 3), dtype=torch.uint8)
    words = bit_strings.pack(codes, bits)
    assert torch.equal(words.T, plain_bit_strings(codes.T, bits))
    assert torch.equal(bit_strings.unpack_all(words, bits, 75), codes)


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_beats_the_whole_range_and_feedback_beats_the_search(symmetric):
    weight, x = torch.randn(48, 256), torch.randn(1024, 64) @ torch.randn(64, 256) + torch.randn(1024, 256)
    groups = weight.view(48, 2, 128)
    steps = groups.abs().amax(-1, keepdim=True) / 7.5
    plain = ((groups / steps).round().clamp(-8, 7) * steps).view_as(weight)
    nearest, fed = (decode(encode(weight, "w4a16", symmetric=symmetric, calibration=each)) for each in (None, x))
    assert relative_error(nearest, weight) < 0.95 * relative_error(plain, weight)
    assert relative_error(x @ fed.T, x @ weight.T) < 0.6 * relative_error(x @ nearest.T, x @ weight.T)


@pytest.mark.parametrize(("format", "error"), [("w4a16", 0.12), ("w8a16", 0.01), ("fp8", 0.03)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_experts_rows_of_zeros_and_extreme_sizes(format, error, dtype):
    weight = torch.randn(3, 20, 192)
    weight[0, 0], weight[1], weight[2] = 0, weight[1] * 1e-3, weight[2] * 1e4
    packed = pw.quantize(weight := weight.to(dtype), format)
    decoded = packed.dequantize(torch.float32)
    assert not decoded[0, 0].any() and max(map(relative_error, decoded, weight)) < error
    assert dtype == torch.float32 or packed.nbytes == FORMATS[format].nbytes(weight.shape, {})


@pytest.mark.parametrize(
    ("format", "columns", "options", "message"),
    [
        ("w4a16", 48, {}, "multiple of 32"),
        ("w4a16", 192, {"group_size": 128}, "multiple of 128"),
        ("w4a16", 192, {"group_size": 96}, "group_size"),
        ("w4a16", 64, {"symmetric": "no"}, "symmetric"),
        ("gptq", 64, {}, "only reads gptq.*w4a16"),
    ],
)
def test_refusals(format, columns, options, message):
    with pytest.raises(pw.PackweightError, match=message):
        pw.quantize(torch.ones(4, columns), format, **options)
