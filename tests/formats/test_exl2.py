import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import DATA, encode, relative_error

import packweight as pw
from packweight.formats import bit_strings
from packweight.formats.decode import decode
from packweight.formats.exl2.groups import recover_groups, unify
from packweight.formats.exl2.stored import from_stored, to_stored
from packweight.formats.tiling import arrange


def uneven_inputs(columns):
    return (
        torch.randn(600, columns)
        @ (torch.eye(columns) + 0.1 * torch.randn(columns, columns))
        * torch.randn(columns).exp()
    )


def assert_same(one, other):
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(one, other, strict=True))


def test_the_output_error_is_no_higher_than_upstreams():
    data = load_file(DATA / "exl2" / "quality_b43.safetensors")
    weight, x = data["source_weight"].float(), data["calibration_x"].float()
    matrix = encode(weight, "exl2", calibration=x, recipe=[(4, 0.25, 64), (3, 0.75, 64)])
    stored = to_stored(matrix)
    assert torch.equal(stored.q_groups, data["layer.q_groups"])
    assert torch.equal(stored.q_invperm, data["layer.q_invperm"])
    assert relative_error(x @ decode(matrix).T, x @ weight.T) < 0.090699


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        ("b2_groups_of_16", [(4, 0.25, 32), (2, 0.75, 16)]),
        ("mixed_632", [(6, 0.05, 32), (3, 0.2, 64), (2, 0.75, 64)]),
        ("mixed_group_sizes", [(8, 0.05, 32), (4, 0.1, 128), (3, 0.85, 128)]),
        ("short_last_b5", [(6, 0.1, 128), (5, 0.9, 128)]),
    ],
)
def test_a_recipe_gives_upstreams_groups(case, recipe):
    data = load_file(DATA / "exl2" / f"{case}.safetensors")
    stored = to_stored(encode(data["expected_weight"], "exl2", recipe=recipe))
    assert torch.equal(stored.q_groups, data["layer.q_groups"])
    assert stored.q_weight.shape == data["layer.q_weight"].shape


@pytest.mark.parametrize("bits", [2.2, 3, 4, 4.25, 5.5, 6.1])
def test_a_budget_is_kept_and_used(bits):
    weight = torch.randn(512, 1024) * 0.02
    packed = pw.quantize(weight, "exl2", bits=bits)
    assert bits - 0.07 < 8 * packed.nbytes / weight.numel() <= bits
    assert relative_error(packed.dequantize(), weight) < 2.1 * 2**-bits


def test_active_inputs_come_first_and_get_the_widest_codes():
    weight, x = torch.randn(256, 256), uneven_inputs(256)
    plain, calibrated = (encode(weight, "exl2", bits=4.25, calibration=inputs) for inputs in (None, x))
    assert torch.equal(calibrated.section("order").long(), x.square().sum(0).argsort(descending=True))
    groups = recover_groups(calibrated)[0]
    assert groups[0].bits > 4 > groups[-1].bits
    errors = [relative_error(x @ decode(matrix).T, x @ weight.T) for matrix in (plain, calibrated)]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("magnitude", [1e-3, 0.02, 1000])
def test_eight_bits_keep_their_precision_among_subnormal_steps(magnitude):
    weight = torch.randn(32, 128) * magnitude
    weight[0] = 0
    dense = decode(encode(weight, "exl2", recipe=[(8, 1, 32)]))
    assert relative_error(dense, weight) < 0.007
    assert not dense[0].any()


@given(st.integers(1, 70), st.integers(1, 20), st.floats(2, 8.5), st.booleans())
def test_what_is_written_reads_back(outputs, sixteens, bits, calibrated):
    weight = torch.randn(outputs, 16 * sixteens)
    matrix = encode(weight, "exl2", bits=bits, calibration=uneven_inputs(16 * sixteens) if calibrated else None)
    again = from_stored(to_stored(matrix), outputs)
    assert again.layout == matrix.layout
    assert_same((again.rows, again.shared), (matrix.rows, matrix.shared))


def test_conversion_crosses_its_chunks():
    runs = [1, 2, 0, 70, 3, 1]
    q_weight = torch.randint(-(2**31), 2**31, (311, 1056), dtype=torch.int32)
    planes = bit_strings.to_planes(q_weight, runs)
    assert torch.equal(planes[1040:], bit_strings.to_planes(q_weight[:, 1040:], runs))
    assert torch.equal(bit_strings.from_planes(planes, runs), q_weight)


def test_unify_loses_nothing():
    recipes = [[(8, 1, 128)], [(5, 0.3, 32), (3, 0.7, 64)], [(4, 0.5, 96), (2, 0.5, 16)]]
    matrices = [encode(torch.randn(40, 224), "exl2", recipe=recipe) for recipe in recipes]
    unified = unify([arrange(matrices[0], tiled=True), *matrices[1:]])
    assert len({matrix.layout for matrix in unified}) == 1
    for matrix, common in zip(matrices, unified, strict=True):
        assert torch.equal(decode(common), decode(matrix))
        assert_same(to_stored(arrange(common, tiled=False)), to_stored(matrix))


def test_each_expert_has_its_own_calibration():
    weight, inputs = torch.randn(3, 64, 128), [uneven_inputs(128), None, uneven_inputs(128)]
    packed = pw.quantize(weight, "exl2", calibration=inputs)
    alone = torch.stack([decode(encode(w, "exl2", calibration=x)) for w, x in zip(weight, inputs, strict=True)])
    assert torch.equal(packed.dequantize(), alone)
    x, sizes = torch.randn(7, 128), torch.tensor([2, 0, 5])
    with pw.precision("exact"):
        y = pw.grouped_linear(x, packed, sizes)
    assert relative_error(y, torch.cat([x[:2] @ alone[0].T, x[2:] @ alone[2].T])) < 1e-5


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.ones(4, 40), {}, "multiple of 16"),
        (torch.full((4, 32), 1e5), {}, "too large"),
        (torch.ones(4, 32), {"bits": 1.5}, "bits from"),
        (torch.ones(4, 32), {"bits": "4"}, "bits from"),
        (torch.ones(4, 32), {"bits": 4, "recipe": [(4, 1, 32)]}, "not both"),
        (torch.ones(4, 32), {"recipe": [(3, 0.5, 32), (4, 0.5, 32)]}, "not an exl2 recipe"),
        (torch.ones(4, 32), {"recipe": [4, 32]}, "not an exl2 recipe"),
        (torch.ones(4, 32), {"recipe": 4}, "not an exl2 recipe"),
        (torch.ones(4, 48), {"recipe": [(4, 1, 32)]}, "end with 2-bit"),
        (torch.ones(4, 32), {"calibration": torch.ones(5, 64)}, r"\[n, 32\]"),
        (torch.ones(4, 32), {"calibration": torch.full((5, 32), torch.nan)}, "NaN"),
        (torch.ones(2, 4, 32), {"calibration": [None]}, "each expert"),
    ],
)
def test_bad_input_is_explained(weight, options, message):
    with pytest.raises(pw.PackweightError, match=message):
        pw.quantize(weight, "exl2", **options)
