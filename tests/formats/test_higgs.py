import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import DATA, relative_error

import packweight as pw
from packweight.formats.decode import decode
from packweight.formats.higgs import flute
from packweight.formats.higgs.encode import common_rotation, encode, trained_grid
from packweight.native import native_module

# The error on N(0, 1) of the grids that transformers ships, by bits and p.
STOCK_ERRORS = {(2, 1): 0.11764, (3, 1): 0.03465, (4, 1): 0.009527, (2, 2): 0.10770, (3, 2): 0.02965, (4, 2): 0.007768}


def nearest(grid, values):
    codes, scales = torch.empty(len(values), 1, dtype=torch.uint8), torch.empty(len(values))
    search = native_module("_encoders").Grid(grid.numpy())
    search.round(values.numpy(), torch.ones(len(values), 1).numpy(), scales.numpy(), codes.numpy())
    return codes[:, 0].long()


def points(bits, p):
    table = trained_grid(bits, p)
    return torch.cartesian_prod(table, table) if p == 1 else table.view(-1, 2)


@pytest.mark.parametrize(("bits", "p"), STOCK_ERRORS)
def test_our_grids_are_as_good_as_the_stock_ones(bits, p):
    line = torch.linspace(-6, 6, 700)
    lattice, grid = torch.cartesian_prod(line, line), points(bits, p)
    density = torch.softmax(-lattice.double().square().sum(1) / 2, dim=0)
    error = density @ (lattice - grid[nearest(grid, lattice)]).double().square().mean(1)
    assert 0.98 < error / STOCK_ERRORS[bits, p] < 1.005


def test_the_largest_grid_is_mirrored():
    quadrants = trained_grid(4, 2).view(4, 64, 2)
    assert (quadrants[0] > 0).all()
    assert torch.equal(quadrants, quadrants[0] * torch.tensor([[1, 1], [-1, 1], [1, -1], [-1, -1]])[:, None])


@pytest.mark.parametrize(
    "grid", [points(4, 2), points(3, 1), torch.tensor([[1.0, 1], [9, -9], [1, 1], [-1, 1]])], ids=len
)
def test_the_search_agrees_with_brute_force(grid):
    values = torch.cat([torch.randn(8000, 2) * 1.5, torch.randn(500, 2) * 20, grid, torch.zeros(1, 2)])
    assert torch.equal(nearest(grid, values), (values[:, None] - grid).square().sum(-1).argmin(1))


def test_the_binding_checks_sizes():
    search = native_module("_encoders").Grid(points(2, 2).numpy())
    arrays = torch.ones(4, 8), torch.ones(4, 1), torch.ones(4), torch.ones(4, 3, dtype=torch.uint8)
    with pytest.raises(ValueError, match="expected values"):
        search.round(*(array.numpy() for array in arrays))
    with pytest.raises(ValueError, match="256 points"):
        native_module("_encoders").Grid(torch.ones(257, 2).numpy())


@pytest.mark.parametrize("file", sorted((DATA / "higgs").glob("*.safetensors")), ids=lambda file: file.stem)
def test_the_error_is_no_higher_than_the_stock_quantizers(file):
    data, bits, p = load_file(file), int(file.stem[1]), int(file.stem[4])
    source = data["source_weight_rows"]
    ours = pw.quantize(source, f"higgs{bits}", p=p, group_size=64).dequantize(torch.float32)
    if "padded" in file.stem:  # stock padding spends more bits, and part of its error falls outside the weight
        assert relative_error(ours, source) ** 2 < STOCK_ERRORS[bits, p]
    else:
        assert relative_error(ours, source) < relative_error(data["expected_weight_rows"], source)


@given(st.sampled_from(list(STOCK_ERRORS)), st.integers(1, 700), st.sampled_from([1e-7, 0.02, 1e4]))
def test_any_shape_and_magnitude(kind, columns, magnitude):
    bits, p = kind
    weight = torch.randn(2, 1 + 4000 // columns, columns) * magnitude
    packed = pw.quantize(weight, f"higgs{bits}", p=p)
    assert relative_error(packed.dequantize(), weight) ** 2 < 1.1 * STOCK_ERRORS[kind]
    assert packed.parts[0].layout.stored_columns < columns + 64


@pytest.mark.parametrize(("columns", "rotation", "bits"), [(576, 64, 4.28), (960, 64, 4.27), (2048, 512, 4.07)])
def test_the_rotation_shrinks_to_fit_the_row(columns, rotation, bits):
    layout = encode(torch.randn(4, columns), "higgs4").layout
    assert (layout.rotation, layout.stored_columns) == (rotation, columns)
    assert 8 * layout.row_bytes / columns < bits


def test_zeros_stay_zero_and_an_offset_is_not_clipped():
    weight = torch.stack([torch.zeros(512), torch.ones(512)])
    dense = decode(encode(weight, "higgs4"))
    assert not dense[0].any()
    assert relative_error(dense[1].mean(), weight[1].mean()) < 0.1


def test_overflow_is_refused():
    with pytest.raises(pw.PackweightError, match="overflow"):
        encode(torch.full((1, 64), 6e4, dtype=torch.float16), "higgs4")


def test_eight_bits_behind_the_rotation():
    weight = torch.randn(32, 192) * torch.randn(192).exp()
    weight[3] = 0
    matrix = encode(weight, "higgs8")
    assert (matrix.layout.codes, matrix.layout.rotation) == ("uint8", 64)
    assert relative_error(decode(matrix), weight) < 0.007


@pytest.mark.parametrize(("name", "p"), [("higgs3", 1), ("higgs4", 2), ("higgs8", 2)])
def test_calibration_lowers_the_output_error(name, p):
    weight, mixing = torch.randn(32, 160), torch.randn(160, 160) * torch.logspace(0, -2, 160)[:, None]
    inputs, unseen = (torch.randn(2, 1000, 160) @ mixing).unbind()
    plain, calibrated = (decode(encode(weight, name, p=p, calibration=x)) for x in (None, inputs))
    errors = [relative_error(unseen @ dense.T, unseen @ weight.T) for dense in (plain, calibrated)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("option", [{"p": 3}, {"p": True}, {"group_size": 100}, {"hadamard_size": 1 << 16}], ids=str)
def test_bad_options_are_named(option):
    with pytest.raises(pw.PackweightError, match=f"{next(iter(option))}="):
        pw.quantize(torch.randn(4, 64), "higgs4", **option)


def test_a_model_gets_one_rotation_for_the_layers_that_flute_can_store():
    shapes = {"up": (11008, 4096), "down": (4096, 11008), "odd": (100, 64), "experts": (4, 128, 64)}
    assert common_rotation("higgs4", shapes) == {"up": 256, "down": 256}


@given(st.sampled_from([(2, 32), (2, 64), (3, 32), (4, 32), (4, 64)]), st.integers(1, 3), st.integers(1, 5))
def test_flute_tiles_round_trip(kind, tiles, pairs):
    bits, height = kind
    indices = torch.randint(4**bits, (tiles * flute.output_multiple(bits, height), pairs), dtype=torch.uint8)
    assert torch.equal(flute.unpack(flute.pack(indices, bits, height), bits, height), indices)
