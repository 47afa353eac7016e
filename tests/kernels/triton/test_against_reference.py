"""The Triton kernels against the reference: on a GPU, or on the CPU when test_interpreter.py runs this file.

PACKWEIGHT_ALL_KERNELS=1 runs every test for every kind of weight.
"""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import EXACT_TOLERANCE, FAST_TOLERANCE, encode, relative_error
from triton_support import INTERPRETED, accesses_stay_inside_arguments, quicker_interpreter  # noqa: F401

from packweight.formats.matrix import PackedMatrix
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.formats.tiling import arrange
from packweight.kernels import reference
from packweight.kernels.precision import precision

pytest.importorskip("triton")

from packweight.kernels import triton as backend

DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter cannot multiply in bfloat16

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]


def kinds(*covering):
    return pytest.mark.parametrize("kind", KINDS if os.environ.get("PACKWEIGHT_ALL_KERNELS") else covering)


def moved(value):
    if isinstance(value, PackedMatrix):
        return replace(value, rows=moved(value.rows), shared=moved(value.shared))
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


def run(function, *arguments):
    return getattr(backend, function)(*map(moved, arguments)).cpu()


def weight(kind, *shape, tiled=True):
    return arrange(random_matrix(kind, shape), tiled)


def check_decoding(function, matrix, *arguments):
    got, expected = run(function, matrix, *arguments), getattr(reference, function)(matrix, *arguments)
    assert got.dtype == expected.dtype
    if matrix.layout.rotation:  # the order of its sums is free
        assert relative_error(got, expected) < EXACT_TOLERANCE[got.dtype]
    else:
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def check_product(function, x, *arguments, mode="exact"):
    with precision(mode):
        got = run(function, x, *arguments)
    assert got.dtype == x.dtype
    tolerance = EXACT_TOLERANCE[x.dtype] if mode == "exact" else FAST_TOLERANCE
    assert relative_error(got, getattr(reference, function)(x.float(), *arguments)) < tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_decoder_in_each_of_its_uses(kind):
    matrix = weight(kind, 16, 250)
    check_decoding("gather", weight(kind, 19, 250), torch.tensor([18, 0, 7, 16, 7]), torch.float32)
    check_product("linear", torch.randn(1, 250, dtype=HALF), matrix, None, False, mode="fast")
    check_product("linear", torch.randn(17, 250, dtype=HALF), matrix, None, False, mode="fast")
    if not INTERPRETED:
        check_product("linear", torch.randn(70, 250, dtype=HALF), matrix, None, False, mode="fast")


@kinds("q4_k", "q8_0", "higgs3_p1", "higgs4_p2")
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (3, torch.float32), (3, torch.float16)])
def test_the_fast_mode_in_the_other_types(kind, tokens, dtype):
    check_product("linear", torch.randn(tokens, 250, dtype=dtype), weight(kind, 16, 250), None, False, mode="fast")


def test_small_scales_survive_in_float16():
    matrix = arrange(encode(1e-5 * torch.randn(16, 256), "nf4"), tiled=True)
    check_product("linear", 100 * torch.randn(1, 256, dtype=torch.float16), matrix, None, False, mode="fast")


@pytest.mark.parametrize(("tokens", "dtype"), [(3, HALF), (9, HALF), (3, torch.float32)])
def test_nan_stays_in_its_row(tokens, dtype):
    x = torch.randn(tokens, 256, dtype=dtype)
    x[1, 77] = torch.nan
    got = run("linear", x, weight("q4_k", 16, 256), None, False)
    assert torch.equal(got.isnan(), x.isnan().any(1, keepdim=True).expand_as(got))


@pytest.mark.parametrize("kind", ["nf4", "higgs4_p2"])
def test_nan_in_a_table_is_not_rounded_away(kind):
    matrix = weight(kind, 16, 256)
    matrix.section("table")[5] = torch.nan
    assert run("linear", torch.randn(1, 256, dtype=HALF), matrix, None, False).isnan().all()


@kinds("q6_k", "nf4", "higgs3_p2")
@pytest.mark.parametrize(
    ("shape", "tiled", "dtype"),
    [((32, 530), True, torch.bfloat16), ((2, 5, 70), True, torch.float32), ((17, 1), False, torch.float16)],
)
def test_dequantize(kind, shape, tiled, dtype):
    check_decoding("dequantize", weight(kind, *shape, tiled=tiled), dtype)


@kinds("q4_0")
@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "tiled", "dtype"),
    [
        (1, 19, 2100, True, torch.float32),
        (1, 17, 33, False, torch.float16),
        (2, 80, 300, True, HALF),
        (8, 48, 2100, True, torch.float16),
        (16, 80, 300, True, HALF),
        (17, 35, 70, True, torch.float32),
        (130, 16, 130, True, torch.float16),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_linear_with_bias(kind, tokens, rows, columns, tiled, dtype, transposed):
    if transposed:
        columns = min(columns, 300)
    inputs, outputs = (rows, columns) if transposed else (columns, rows)
    x, bias = torch.randn(tokens, inputs, dtype=dtype), torch.randn(outputs, dtype=dtype)
    check_product("linear", x, weight(kind, rows, columns, tiled=tiled), bias, transposed)


@kinds("q4_k", "q5_0")
@pytest.mark.parametrize("tokens", [9, 40, 130])
def test_the_tiles_for_hopper(kind, tokens, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(sys.modules["packweight.kernels.triton.gemm"], "capability", lambda device: 90)
    x, bias = torch.randn(tokens, 512, dtype=HALF), torch.randn(144, dtype=HALF)
    check_product("linear", x, weight(kind, 144, 512), bias, False, mode="fast")


@pytest.mark.parametrize(("shape", "transposed"), [((16, 2100), False), ((528, 64), True)])
def test_a_long_sum_is_split(shape, transposed):
    inputs, outputs = shape if transposed else shape[::-1]
    x, bias = torch.randn(17, inputs, dtype=HALF), torch.randn(outputs, dtype=HALF)
    check_product("linear", x, weight("int4", *shape), bias, transposed)


@kinds("q5_0", "exl2")
@pytest.mark.parametrize("transposed", [False, True])
def test_vendor_product_in_several_parts(kind, transposed, monkeypatch):
    monkeypatch.setattr(backend, "VENDOR_TOKENS", 2)
    monkeypatch.setattr(backend, "SCRATCH_BYTES", 1)
    shape = (16, 530) if transposed else (19, 70)
    inputs, outputs = shape if transposed else shape[::-1]
    x, bias = torch.randn(3, inputs, dtype=HALF), torch.randn(outputs, dtype=HALF)
    check_product("linear", x, weight(kind, *shape), bias, transposed)


def test_a_change_of_basis_decodes_in_several_parts(monkeypatch):
    monkeypatch.setattr(backend, "SCRATCH_BYTES", 1)
    matrix = weight("exl2", 19, 70)
    check_decoding("dequantize", matrix, torch.float16)
    check_decoding("gather", matrix, torch.arange(19).flip(0), torch.float16)


@kinds("mxfp4", "exl2")
@pytest.mark.parametrize(
    ("m_sizes", "rows", "transposed"),
    [
        ([0, 1, 0, 1, 0], 16, False),
        ([0, 1, 0, 1, 0], 19, False),
        ([9, 0, 0, 0, 1], 16, False),
        ([17, 0, 12], 16, False),
        ([0, 3, 1], 19, False),
        ([2, 0, 3], 19, True),
    ],
)
def test_grouped_linear(kind, m_sizes, rows, transposed):
    x = torch.randn(sum(m_sizes), rows if transposed else 60, dtype=HALF)
    check_product("grouped_linear", x, weight(kind, len(m_sizes), rows, 60), torch.tensor(m_sizes), transposed)


def test_gguf_blocks_may_be_ordered():
    matrix = weight("iq2_xs", 2, 16, 256)
    orders = torch.stack([torch.randperm(256), torch.randperm(256)]).int()
    matrix = PackedMatrix(replace(matrix.layout, ordered=True), matrix.rows, orders)
    check_product("grouped_linear", torch.randn(1, 256), matrix, torch.tensor([0, 1]), False)


@pytest.mark.parametrize("rotation", [32, 1024, 8192 if INTERPRETED else 32768])
def test_rotation(rotation):
    from packweight.formats.basis import rotate
    from packweight.kernels.triton.basis import change_basis
    from packweight.kernels.triton.experts import Groups

    layout = replace(random_matrix("higgs2_p1", (1, 32)).layout, columns=rotation + 5, rotation=rotation)
    rows, table = torch.empty(1, layout.row_bytes, dtype=torch.uint8), torch.empty(4, dtype=torch.int32)
    x, out = torch.randn(1, rotation - 3), torch.empty(1, rotation, device=DEVICE)
    change_basis(out, moved(x), PackedMatrix(layout, rows, table), Groups(), to_stored=True)
    assert relative_error(out, rotate(torch.nn.functional.pad(x, (0, 3)), rotation)) < 1e-6


def test_operands_need_no_alignment():
    matrix = weight("q4_1", 16, 32)
    rows = moved(torch.cat([matrix.rows[0, :1], matrix.rows.flatten()]))[1:].view_as(matrix.rows)
    x = moved(torch.randn(33))[1:].view(1, 32)
    got = backend.linear(x, replace(matrix, rows=rows), None, False)
    assert relative_error(got, reference.linear(x.cpu(), matrix, None, False)) < 1e-5


@pytest.mark.parametrize("m_sizes", [[-5, 1, 9], [2**62, 2**62, 2**62], [0, 0, 0]])
@pytest.mark.parametrize(("tokens", "transposed"), [(1, False), (3, False), (3, True)])
def test_wrong_counts_are_clamped_and_the_last_expert_takes_the_rest(m_sizes, tokens, transposed):
    matrix, x = weight("int8", 3, 16, 16), torch.randn(tokens, 16, dtype=HALF)
    stops = np.minimum(np.cumsum(np.clip(m_sizes[:-1], 0, tokens)), tokens)
    clamped = torch.tensor(np.diff([0, *stops, tokens]))
    got = run("grouped_linear", x, matrix, torch.tensor(m_sizes), transposed)
    assert relative_error(got, reference.grouped_linear(x, matrix, clamped, transposed)) < FAST_TOLERANCE


def test_rows_that_do_not_exist_are_zeros():
    matrix = weight("q8_0", 17, 32)
    got = run("gather", matrix, torch.tensor([-1, 17, 2**32, 16]), torch.float32)
    assert not got[:3].any()
    assert torch.equal(got[3], reference.dequantize(matrix, torch.float32)[16])


@pytest.mark.parametrize("wrong", [2**31 - 1, -(2**31), 100])
def test_wrong_runs_and_order_stay_in_bounds(wrong):
    matrix = weight("exl2", 16, 100)
    matrix.section("runs")[:] = wrong
    matrix.section("order")[::2] = wrong
    assert run("linear", torch.randn(1, 100), matrix, None, False).isfinite().all()
    assert run("dequantize", matrix, torch.float32).shape == (16, 100)
