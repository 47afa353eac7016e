"""The Triton kernels against the reference: on a GPU, or on the CPU when test_interpreter.py runs this file.

PACKWEIGHT_ALL_KERNELS=1 runs every test for every kind of weight.
"""

import copy
import gc
import math
import os
import pickle
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import EXACT_TOLERANCE, FAST_TOLERANCE, encode, relative_error
from torch import Tensor
from triton_support import INTERPRETED, accesses_stay_inside_arguments, quicker_interpreter  # noqa: F401

from packweight import kernels
from packweight.errors import PackweightError
from packweight.formats.matrix import PackedMatrix, map_bytes
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.formats.tiling import arrange
from packweight.kernels import reference
from packweight.kernels.precision import precision

pytest.importorskip("triton")

from packweight.kernels import triton as backend
from packweight.kernels.triton.launch import launch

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
    for tokens in (17,) if INTERPRETED else (9, 17, 70):
        check_product("linear", torch.randn(tokens, 250, dtype=HALF), matrix, None, False, mode="fast")


@kinds("q4_k", "q8_0", "higgs3_p1", "higgs4_p2")
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (3, torch.float32), (3, torch.float16)])
def test_the_fast_mode_in_the_other_types(kind, tokens, dtype):
    check_product("linear", torch.randn(tokens, 250, dtype=dtype), weight(kind, 16, 250), None, False, mode="fast")


def test_small_scales_survive_in_float16():
    matrix = arrange(encode(1e-5 * torch.randn(16, 256), "nf4"), tiled=True)
    check_product("linear", 100 * torch.randn(1, 256, dtype=torch.float16), matrix, None, False, mode="fast")


@pytest.mark.parametrize("tokens", [1, 9, 17])
@pytest.mark.parametrize(
    ("kind", "peak"), [("q4_0", 6e4), ("q4_0", 8190), ("q4_k", 4e4), ("mxfp4", 4e4), ("int4", 5e4)]
)
def test_large_scales_survive_in_float16_beside_small_ones(kind, peak, tokens):
    dense = torch.empty(16, 256).uniform_(-1, 1)
    dense[:, ::32] = 1
    matrix = arrange(encode(dense * torch.tensor([peak, 1e-3]).repeat(8)[:, None], kind), tiled=True)
    x, got = torch.randn(tokens, 256).div(64).half(), torch.empty(tokens, 16, device=DEVICE)
    backend.project(got, moved(x), [moved(matrix)], [None], None)
    expected = reference.linear(x.float(), matrix, None, False)
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        assert relative_error(got[:, rows], expected[:, rows]) < FAST_TOLERANCE


def test_zeros_stay_zeros_under_any_scale_in_float16():
    matrix = weight("mxfp4", 16, 32, tiled=False)
    matrix.rows[:, 0], matrix.rows[:, 1:] = 200, 0
    assert not run("linear", torch.randn(1, 32).half(), arrange(matrix, tiled=True), None, False).any()


@pytest.mark.parametrize(("tokens", "dtype"), [(3, HALF), (9, HALF), (17, HALF), (3, torch.float32)])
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
@pytest.mark.parametrize("tokens", [17, 40, 130])
def test_the_tiles_for_hopper(kind, tokens, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(sys.modules["packweight.kernels.triton.register_gemm"], "capability", lambda device: 90)
    x, bias = torch.randn(tokens, 512, dtype=HALF), torch.randn(144, dtype=HALF)
    check_product("linear", x, weight(kind, 144, 512), bias, False, mode="fast")


@pytest.mark.parametrize(("shape", "transposed"), [((16, 2100), False), ((5, 600), False), ((528, 64), True)])
def test_a_long_sum_is_split(shape, transposed, launches):
    inputs, outputs = shape if transposed else shape[::-1]
    x, bias = torch.randn(17, inputs, dtype=HALF), torch.randn(outputs, dtype=HALF)
    check_product("linear", x, weight("int4", *shape), bias, transposed)
    assert launches[-1] == "_add_parts"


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
        ([35, 0, 12], 16, False),
        ([0, 3, 1], 19, False),
        ([2, 0, 3], 19, True),
    ],
)
def test_grouped_linear(kind, m_sizes, rows, transposed):
    x = torch.randn(sum(m_sizes), rows if transposed else 60, dtype=HALF)
    check_product("grouped_linear", x, weight(kind, len(m_sizes), rows, 60), torch.tensor(m_sizes), transposed)


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel that is chosen and launched."""
    names = []

    def record(kernel, *arguments, **options):
        names.append(kernel.fn.__name__)
        return launch(kernel, *arguments, **options)

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{backend.__name__}.") and hasattr(module, "launch") and not name.endswith(".launch"):
            monkeypatch.setattr(module, "launch", record)
    return names


def check_projection(x, matrices, biases, m_sizes=None, dtype=HALF, tolerance=FAST_TOLERANCE):
    """Into the middle of a wider tensor, at an odd address."""
    widths = [matrix.shape[-2] for matrix in matrices]
    frame = torch.full((len(x), sum(widths) + 3), 7.0, dtype=dtype, device=DEVICE)
    backend.project(frame[:, 1:-2], moved(x), [*map(moved, matrices)], [*map(moved, biases)], moved(m_sizes))
    assert (frame[:, [0, -2, -1]] == 7).all()
    for got, matrix, bias in zip(frame[:, 1:-2].split(widths, 1), matrices, biases, strict=True):
        if m_sizes is None:
            expected = reference.linear(x.float(), matrix, None, False)
        else:
            expected = reference.grouped_linear(x.float(), matrix, m_sizes, False)
        if bias is not None:
            expected += bias if m_sizes is None else bias.repeat_interleave(m_sizes, 0)
        assert relative_error(got, expected) < tolerance


@pytest.mark.parametrize("tokens", [1, 8, 9, 16])
def test_a_projection_of_few_tokens_is_one_launch(tokens, launches):
    matrices = [weight(kind, rows, 512) for kind, rows in [("q4_k", 48), ("q6_k", 16), ("q4_k", 16), ("q4_k", 32)]]
    biases = [torch.randn(48), None, None, torch.randn(32, dtype=torch.bfloat16)]
    check_projection(torch.randn(tokens, 512, dtype=HALF), matrices, biases)
    assert launches == ["_skinny"]


@pytest.mark.parametrize(("kinds", "bases"), [(["higgs4_p2", "higgs3_p1", "nf4"], 1), (["exl2", "exl2"], 2)])
def test_matrices_share_a_basis_where_they_can(kinds, bases, launches):
    matrices = [weight(kind, 16 * (i + 1), 256) for i, kind in enumerate(kinds)]
    check_projection(torch.randn(2, 256, dtype=HALF), matrices, [None] * len(kinds))
    assert launches == [*["_change_basis"] * bases, "_skinny"]


def test_matrices_of_one_form_keep_their_own_tables():
    matrices = [weight("nf4", 16, 128), weight("nf4", 32, 128)]
    matrices[1].section("table").neg_()
    check_projection(torch.randn(2, 128, dtype=HALF), matrices, [None, None])


@pytest.mark.parametrize("tokens", [1, 12])
def test_float32_outputs_are_not_rounded_to_the_type_of_the_input(tokens):
    matrix, x = weight("f16" if INTERPRETED else "bf16", 32, 64), torch.randn(tokens, 64)
    check_projection(x.to(HALF), [matrix], [torch.randn(32)], dtype=torch.float32, tolerance=1e-5)


@pytest.mark.parametrize(
    ("tokens", "dtype", "out"),
    [(1, torch.float32, HALF), (3, HALF, torch.bfloat16), (20, HALF, torch.float32), (24, HALF, torch.float32)],
)
def test_a_projection_on_every_loop(tokens, dtype, out, monkeypatch):
    monkeypatch.setattr(backend, "VENDOR_TOKENS", 24)
    matrices = [weight("q4_0", 19, 70), weight("q8_0", 5, 70, tiled=False), weight("q4_k", 16, 70)]
    biases = [torch.randn(19), torch.randn(5, dtype=torch.float16), None]
    check_projection(torch.randn(tokens, 70, dtype=dtype), matrices, biases, dtype=out)


@pytest.mark.parametrize("m_sizes", [[0, 0, 1], [2, 0, 9], [0, 19, 3], [5, 0, 40]])
def test_a_projection_through_experts(m_sizes):
    matrices = [weight("q4_0", 3, 16, 64), weight("nf4", 3, 19, 64), weight("q4_0", 3, 32, 64)]
    biases = [torch.randn(3, 16), torch.randn(3, 19), torch.randn(3, 32, dtype=HALF)]
    check_projection(torch.randn(sum(m_sizes), 64, dtype=HALF), matrices, biases, torch.tensor(m_sizes))


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
@pytest.mark.parametrize(("tokens", "processors"), [(1, 1), (1, 132), (11, 1), (11, 2), (11, 132)])
def test_few_tokens_with_any_number_of_warps(kind, tokens, processors, monkeypatch):
    monkeypatch.setattr(sys.modules["packweight.kernels.triton.skinny"], "processors", lambda device: processors)
    check_product("linear", torch.randn(tokens, 2336, dtype=HALF), weight(kind, 80, 2336), None, False, mode="fast")


def check_call(matrix, launches, batch=(1,), dtype=HALF, offset=0, step=1, bias_dtype=None, mode="fast"):
    """Returns how many launches had to be chosen."""
    rows, columns = matrix.shape
    x = moved(torch.randn(math.prod(batch) * columns * step + offset, dtype=dtype))[offset::step].view(*batch, columns)
    bias = bias_dtype and torch.randn(rows, dtype=bias_dtype)
    launches.clear()
    with precision(mode):
        got = kernels.linear(x, matrix, moved(bias))
    expected = x.cpu().float() @ reference.dequantize(map_bytes(matrix, Tensor.cpu), torch.float32).T
    assert (got.shape, got.dtype) == (expected.shape, dtype)
    assert relative_error(got, expected if bias is None else expected + bias) < FAST_TOLERANCE
    return len(launches)


@pytest.mark.parametrize(
    ("kind", "shape", "batch", "dtype", "count"),
    [
        ("q4_0", (16, 64), (2, 3), HALF, 1),
        ("exl2", (16, 64), (), torch.float32, 2),
        ("higgs3_p1", (16, 1024), (17,), HALF, 4),
        ("q4_0", (5, 600), (2,), torch.float32, 3),
    ],
)
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_repeated_call_reuses_its_launches(kind, shape, batch, dtype, count, with_bias, launches):
    matrix, bias_dtype = moved(weight(kind, *shape)), dtype if with_bias else None
    assert [check_call(matrix, launches, batch, dtype, bias_dtype=bias_dtype) for _ in range(2)] == [count, 0]


@pytest.mark.parametrize(
    "change",
    [{"batch": (9,)}, {"dtype": torch.float32}, {"offset": 1}, {"step": 2}, {"bias_dtype": HALF}, {"mode": "exact"}],
    ids=str,
)
def test_another_call_chooses_its_own_launches(change, launches):
    matrix = moved(weight("q4_0", 16, 64))
    assert check_call(matrix, launches)
    assert check_call(matrix, launches, **change)


def test_launches_follow_the_bytes_of_a_weight(launches):
    matrix = moved(weight("exl2", 16, 64))
    check_call(matrix, launches)
    matrix.shared.data = moved(weight("exl2", 16, 64)).shared.clone()
    assert check_call(matrix, launches)
    matrix.rows.data = torch.cat([matrix.rows[0, :2], matrix.rows.flatten()])[2:].view_as(matrix.rows)
    assert check_call(matrix, launches)


def test_rows_after_the_last_tile_are_multiplied_in_every_call(launches):
    matrix = moved(weight("q4_0", 19, 64))
    assert [check_call(matrix, launches, bias_dtype=HALF) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(("x", "bias"), [((4, 32), (16,)), ((), (16,)), ((2, 64), (1, 16)), ((2, 64), (8,))])
def test_a_remembered_call_lets_no_wrong_shape_through(x, bias, launches):
    matrix = moved(weight("q4_0", 16, 64))
    check_call(matrix, launches, (2,), bias_dtype=HALF)
    with pytest.raises(PackweightError, match="shape"):
        kernels.linear(moved(torch.zeros(x, dtype=HALF)), matrix, moved(torch.zeros(bias, dtype=HALF)))


def test_a_remembered_launch_keeps_nothing_alive():
    matrix, x = moved(weight("exl2", 16, 64)), moved(torch.randn(1, 64, dtype=HALF))
    bias = moved(torch.randn(16, dtype=HALF))
    out = kernels.linear(x, matrix, bias)
    assert pickle.dumps(matrix) and copy.deepcopy(matrix).shape == matrix.shape
    passing, weights = [*map(weakref.ref, (x, bias, out))], [*map(weakref.ref, (matrix.rows, matrix.shared))]
    del x, bias, out
    gc.collect()  # the interpreter has cycles
    assert all(each() is None for each in passing)
    del matrix
    gc.collect()
    assert all(each() is None for each in weights)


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
@pytest.mark.parametrize(("tokens", "transposed"), [(1, False), (3, False), (40, False), (3, True)])
def test_wrong_counts_are_clamped_and_the_last_expert_takes_the_rest(m_sizes, tokens, transposed):
    matrix, x = weight("int8", 3, 16, 16), torch.randn(tokens, 16, dtype=HALF)
    stops = np.minimum(np.cumsum(np.clip(m_sizes[:-1], 0, tokens)), tokens)
    clamped = torch.tensor(np.diff([0, *stops, tokens]))
    got = run("grouped_linear", x, matrix, torch.tensor(m_sizes), transposed)
    assert relative_error(got, reference.grouped_linear(x, matrix, clamped, transposed)) < FAST_TOLERANCE


def test_rows_that_do_not_exist_are_not_read():
    """`kernels.gather` has asked the device for an error by then, but does not wait for it."""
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
