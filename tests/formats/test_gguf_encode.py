import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import DATA, encode, relative_error

from packweight import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS, GGUF_BLOCKS
from packweight.formats.decode import decode
from packweight.formats.gguf.search import WRITABLE_TYPES, _lattice
from packweight.formats.registry import FORMATS
from packweight.native import native_module

LIBGGML = json.loads((DATA / "gguf/encoder_error.json").read_text())["types"]
SOURCE = load_file(DATA / "gguf/encoder_source.safetensors")["weight"].float()
IMPORTANCE = 0.25 + (7 * torch.arange(SOURCE.shape[1]) % 16) ** 2 / 16

each_type = pytest.mark.parametrize("name", WRITABLE_TYPES)


def decoded_by_gguf(weight, name, **options):
    rows = encode(weight, name, **options).rows.numpy()
    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[name.upper()]))


@each_type
def test_error_is_no_higher_than_libggmls(name):
    theirs, root = LIBGGML[name.upper()], IMPORTANCE.sqrt()
    if theirs["plain"]:
        assert relative_error(decoded_by_gguf(SOURCE, name), SOURCE) <= theirs["plain"]["rel_rmse"]
    weighted = relative_error(decoded_by_gguf(SOURCE, name, importance=IMPORTANCE) * root, SOURCE * root)
    assert weighted <= theirs["with_importance"]["weighted_rel_rmse"]


@each_type
def test_every_instruction_set_writes_the_same_bytes(name):
    values = torch.cat([SOURCE[:3, :512], torch.zeros(1, 512), torch.randn(2, 512) ** 5]).numpy()
    block, weights = GGUF_BLOCKS[name], torch.rand(512).numpy() + 1e-6
    best, portable = np.zeros((2, len(values), 512 // block.values * block.size), np.uint8)
    native_module("_encoders").encode_blocks(name, values, weights, _lattice(name), best)
    native_module("_encoders").encode_blocks(name, values, weights, _lattice(name), portable, portable=True)
    assert np.array_equal(best, portable)


@each_type
def test_awkward_rows(name):
    spike = torch.zeros(256).index_fill(0, torch.tensor([77]), -3.0)
    rows = torch.stack([torch.ones(256), -torch.ones(256), 5 + torch.rand(256), 1e3 * torch.randn(256), spike])
    for importance in (None, torch.zeros(256), torch.arange(256.0) // 255):
        decoded = decoded_by_gguf(torch.cat([rows, torch.zeros(1, 256), 1e-40 * rows[:1]]), name, importance=importance)
        assert decoded.isfinite().all()
        assert decoded[-2:].abs().max() < 1e-30
    limits = [0.3, 0.3, 0.3, 0.5, 0.9 if name.startswith(("iq2", "iq3")) else 0.15]
    for got, row, limit in zip(decoded_by_gguf(rows, name), rows, limits, strict=True):
        assert relative_error(got, row) < limit


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q8_0", "mxfp4", "q4_k"])
def test_rows_and_experts_are_independent(name):
    columns = 3 * GGUF_BLOCKS[name].values
    weight, importance = torch.randn(2, 5, columns), torch.rand(2, columns)
    rows = encode(weight, name, importance=importance).rows
    for expert, row in ((0, 0), (1, 3)):
        alone = encode(weight[expert, row : row + 1], name, importance=importance[expert])
        assert torch.equal(rows[expert, row], alone.rows[0])


@pytest.mark.parametrize("name", ["tq1_0", "tq2_0", "mxfp4", "q4_0"])
def test_weights_that_the_type_can_hold_are_kept_exactly(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    weight = torch.from_numpy(gguf.dequantize(gguf.quantize(SOURCE[:2].numpy(), kind), kind))
    assert torch.equal(decoded_by_gguf(weight, name), weight)


@each_type
def test_calibration_lowers_the_error_of_the_output(name):
    weight = SOURCE[:16, :512]
    inputs = torch.randn(1024, 32) @ torch.randn(32, 512) + torch.randn(1024, 512)
    plain = relative_error(inputs @ decoded_by_gguf(weight, name).T, inputs @ weight.T)
    calibrated = relative_error(inputs @ decoded_by_gguf(weight, name, calibration=inputs).T, inputs @ weight.T)
    assert calibrated < 0.6 * plain


@each_type
def test_feedback_goes_by_the_values_that_the_bytes_hold(name):
    spike, block = torch.zeros(1, 256).index_fill(1, torch.tensor([77]), -3.0), GGUF_BLOCKS[name]
    values = torch.cat(
        [SOURCE[:2, :256], spike, 0 * spike, 1 + spike, 1e-7 * torch.randn(1, 256), torch.randn(2, 256) ** 5]
    )
    spread, weights = (
        (torch.eye(256) + 0.05 * torch.randn(256, 256).triu(1)).numpy(),
        torch.cat([torch.rand(128) ** 8 + 1e-9, 0.2 + 0.8 * torch.rand(128)]).numpy(),
    )
    best, portable = np.zeros((2, len(values), 256 // block.values * block.size), np.uint8)
    rounded, encode_blocks = np.zeros(values.shape, np.float32), native_module("_encoders").encode_blocks
    encode_blocks(name, values.numpy(), weights, _lattice(name), portable, spread, rounded, portable=True)
    encode_blocks(name, values.numpy(), weights, _lattice(name), best, spread, rounded)
    assert np.array_equal(best, portable)
    decoded = gguf.dequantize(best, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_allclose(rounded, decoded, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("name", ["iq3_xxs", "iq3_s"])
def test_with_unrelated_inputs_the_points_around_a_cell_do_as_well_as_the_whole_grid(name):
    weight, importance = torch.randn(64, 256), 0.2 + torch.rand(256)
    by_cells, by_grid = (
        relative_error(decoded_by_gguf(weight, name, **options) * importance.sqrt(), weight * importance.sqrt())
        for options in ({"calibration": importance.sqrt().diag()}, {"importance": importance})
    )
    assert by_cells < 1.02 * by_grid


@pytest.mark.parametrize("name", ["iq2_s", "iq3_xxs", "iq3_s"])
def test_a_small_value_in_a_column_that_matters_most_gets_a_scale_that_fits_it(name):
    weight, sizes = torch.randn(64, 256), torch.ones(256).index_fill(0, torch.tensor([77]), 100)
    weight[:, 77] = 0.1 + 0.3 * torch.rand(64)
    errors = (decoded_by_gguf(weight, name, calibration=sizes.diag()) - weight).square().mean(dim=0).sqrt()
    assert errors[77] < 0.12 * errors[:64].mean()


@each_type
def test_unrelated_inputs_round_about_as_well_as_their_importance(name):
    weight, root = SOURCE[:8, :512], IMPORTANCE[:512].sqrt()
    weighted, calibrated = (
        relative_error(decoded_by_gguf(weight, name, **options) * root, weight * root)
        for options in ({"importance": IMPORTANCE[:512]}, {"calibration": root.diag()})
    )
    assert calibrated < 1.03 * weighted


@pytest.mark.parametrize("name", [name for name in (*WRITABLE_TYPES, "higgs3", "w4a16") if FORMATS[name].scales_rows])
def test_a_gain_for_each_row_goes_into_the_scales(name):
    matrix, gains = encode(torch.randn(2, 3, 512).half(), name), 0.5 + torch.rand(2, 3)
    scaled = FORMATS[name].with_gains(matrix, gains)
    assert relative_error(decode(scaled.expert(1)), decode(matrix.expert(1)) * gains[1, :, None]) < 2e-3


@pytest.mark.parametrize("name", FLOAT_BLOCKS)
def test_float_rows_are_padded(name):
    weight = torch.randint(-8, 8, (3, 45)).float()
    assert torch.equal(decode(encode(weight, name)), weight)


@pytest.mark.parametrize(
    ("name", "weight", "options", "message"),
    [
        ("iq1_s", torch.ones(1, 256), {}, "only reads iq1_s"),
        ("q4_k", torch.ones(1, 96), {}, "multiple of 256 values, not 96"),
        ("q4_0", torch.ones(1, 32), {"importance": torch.ones(31)}, "one value for each column"),
        ("q4_0", torch.ones(1, 32), {"importance": -torch.ones(32)}, "not negative"),
        ("q4_0", torch.ones(1, 32), {"importance": torch.ones(32), "calibration": torch.ones(4, 32)}, "not both"),
        *[(name, torch.full((1, 256), 1e30), {}, "too large") for name in ("q8_0", "q4_k", "q6_k", "iq2_s", "f16")],
    ],
)
def test_refusals(name, weight, options, message):
    with pytest.raises(PackweightError, match=message):
        encode(weight, name, **options)


def test_the_binding_checks_sizes():
    values, weights = np.ones((2, 64), np.float32), np.ones(64, np.float32)
    with pytest.raises(ValueError, match="sizes"):
        native_module("_encoders").encode_blocks("q8_0", values, weights, _lattice("q8_0"), np.zeros((2, 67), np.uint8))
