"""Every C++ path that this CPU can run, against libggml's values and the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import DATA, EXACT_TOLERANCE, FAST_TOLERANCE, relative_error

import packweight as pw
from packweight.formats import planar, tiling
from packweight.formats.blocks import GGUF_BLOCKS
from packweight.formats.bnb import nested_table
from packweight.formats.decode import decode
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix, join_sections
from packweight.formats.synthetic import KINDS, random_matrix
from packweight.kernels import cpu

DTYPES = list(EXACT_TOLERANCE)


@pytest.fixture(autouse=True, scope="module", params=cpu.native.paths())
def path(request):
    before = cpu.path()
    cpu.native.use_path(request.param)
    yield
    cpu.native.use_path(before)


def columns_for(kind, wanted):
    """GGUF rows are whole blocks; the other formats pad theirs."""
    block = GGUF_BLOCKS.get(KINDS[kind]["codes"])
    return -(-wanted // block.values) * block.values if block else wanted


def check_product(matrix, weight, x, bias=None):
    expected = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    assert relative_error(cpu.linear(x, matrix, bias, False), expected) < FAST_TOLERANCE
    with pw.precision("exact"):
        assert relative_error(cpu.linear(x, matrix, bias, False), expected) < EXACT_TOLERANCE[x.dtype]


@pytest.mark.parametrize("file", ["types", "types_random"])
def test_decodes_as_libggml(file):
    golden = load_file(DATA / "gguf" / f"{file}.safetensors")
    for name in [*GGUF_BLOCKS, "f8_e4m3"]:
        blocks, expected = (golden[f"{name.upper()}.{key}"].repeat(3, 1) for key in ("blocks", "expected"))
        plain = PackedMatrix(Layout(name, name, expected.shape[1]), blocks)
        for matrix in (plain, cpu.arrange(plain, True)):
            assert torch.equal(cpu.dequantize(matrix, torch.float32), expected), name


@pytest.mark.parametrize("kind", KINDS)
def test_every_operation(kind):
    plain = random_matrix(kind, (37, columns_for(kind, 601)))
    tiled = cpu.arrange(plain, True)
    assert torch.equal(tiled.rows, tiling.arrange(plain, True).rows)
    assert torch.equal(cpu.arrange(tiled, False).rows, plain.rows)
    weight, ids = decode(plain), torch.randint(37, (21,))
    for matrix in (plain, tiled):
        decoded = cpu.dequantize(matrix, torch.float32)
        assert relative_error(decoded, weight) <= (1e-6 if plain.layout.rotation else 0)
        for dtype in DTYPES:
            assert torch.equal(cpu.gather(matrix, ids, dtype), decoded[ids].to(dtype))
        for tokens, dtype in zip((1, 2, 23), DTYPES, strict=True):
            check_product(matrix, weight, torch.randn(tokens, weight.shape[1]).to(dtype), torch.randn(37).to(dtype))
            grad = torch.randn(tokens, 37).to(dtype)
            error = relative_error(cpu.linear(grad, matrix, None, True), grad.double() @ weight.double())
            assert error < EXACT_TOLERANCE[dtype]


@pytest.mark.parametrize("kind", ["q4_k", "bf16", "nf4", "higgs4_mirrored", "exl2"])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped(kind, transposed):
    stack = cpu.arrange(random_matrix(kind, (5, 40, 512)), True)
    counts = [3, 0, 1, 30, 0]
    x = torch.randn(sum(counts), 40 if transposed else 512)
    weights = [decode(stack.expert(index)) for index in range(5)]
    expected = torch.cat([rows @ (w if transposed else w.T) for rows, w in zip(x.split(counts), weights, strict=True)])
    assert relative_error(cpu.grouped_linear(x, stack, torch.tensor(counts), transposed), expected) < FAST_TOLERANCE
    with pw.precision("exact"):
        assert relative_error(cpu.grouped_linear(x, stack, torch.tensor(counts), transposed), expected) < 1e-5


@given(st.sampled_from(sorted(KINDS)), st.integers(24, 300), st.integers(40, 1400), st.integers(1, 300))
def test_any_shape(kind, rows, columns, tokens):
    matrix = cpu.arrange(random_matrix(kind, (rows, columns_for(kind, columns))), True)
    weight = decode(matrix)
    check_product(matrix, weight, torch.randn(tokens, weight.shape[1]))
    grad = torch.randn(tokens, rows)
    assert relative_error(cpu.linear(grad, matrix, None, True), grad.double() @ weight.double()) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["q4_k", "nf4", "bf16", "higgs4_p2", "exl2"])
def test_16_bit_gradients_lose_little_beyond_their_own_rounding(kind, dtype):
    matrix = cpu.arrange(random_matrix(kind, (301, columns_for(kind, 288))), True)
    grad = torch.randn(67, 301)
    grad[0], grad[1, 5], grad[2, 1:] = 1, 300, 0
    if dtype == torch.bfloat16:  # their squares are outside float32's range
        grad[3:5] *= torch.tensor([[1e-30], [1e30]])
    grad = grad.to(dtype)
    expected = grad.double() @ decode(matrix).double()
    for got, row in zip(cpu.linear(grad, matrix, None, True), expected, strict=True):
        assert (got - row).norm() < (row.to(dtype) - row).norm() + 3e-4 * row.norm()
    with pw.precision("exact"):
        assert torch.equal(cpu.linear(grad, matrix, None, True), cpu.linear(grad.float(), matrix, None, True).to(dtype))


def test_16_bit_gradients_cannot_overflow_and_keep_zeros_and_non_finite_values():
    matrix = pw.quantize(torch.full((256, 32), -2.0), "f16").parts[0]
    grad = torch.ones(40, 256, dtype=torch.float16)
    grad[1], grad[2, 7], grad[3, 200] = 0, torch.inf, torch.nan
    got = cpu.linear(grad, matrix, None, True)
    assert (got[4:] == -512).all() and (got[1] == 0).all() and not got[2:4].isfinite().any()


def test_long_inputs_take_several_passes():
    matrix = random_matrix("q4_0", (20, 8192))
    weight, grad = decode(matrix), torch.randn(1100, 20)
    check_product(matrix, weight, torch.randn(1100, 8192))
    assert relative_error(cpu.linear(grad, matrix, None, True), grad @ weight) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_sums_of_extreme_codes_do_not_overflow(kind):
    matrix = random_matrix(kind, (32, 256))
    weight = decode(matrix)
    # Inputs of one size, each with its weight's sign, give the largest sums.
    x = weight.sign()
    got = torch.stack(
        [cpu.linear(x, matrix, None, False).diag(), *(cpu.linear(row[None], matrix, None, False)[0] for row in x)]
    )
    assert relative_error(got[0], (x * weight).sum(1)) < FAST_TOLERANCE
    assert relative_error(got[1:].diag(), (x * weight).sum(1)) < FAST_TOLERANCE


@pytest.mark.parametrize("codes", ["uint4", "uint5", "uint6", "uint8", "table4", "pair2", "pair3", "pair4"])
@pytest.mark.parametrize("byte", [0, 255])
def test_rows_of_the_largest_code(codes, byte):
    layout = Layout("test", codes, 256, scales="f32")
    data = torch.full((16, layout.row_bytes - 4), byte, dtype=torch.uint8)
    table = {"table": torch.linspace(-1, 1, layout.shared_words)} if layout.shared_words else {}
    matrix = PackedMatrix(layout, planar.join_rows(layout, [torch.ones(16, 1)], data), join_sections(layout, **table))
    for pattern in ([1, 1, 1, 1], [1, 1, 0, 0], [0, 0, -1, -1], [1, 0, 1, 0], [1] * 4 + [0] * 4, [0, -1] * 4):
        x = torch.tensor(pattern, dtype=torch.float32).repeat(256 // len(pattern))
        for tokens in (1, 4):
            check_product(matrix, decode(matrix), x.repeat(tokens, 1))


@pytest.mark.parametrize("kind", ["q4_0", "q4_k", "q8_0", "f16", "nf4", "higgs4_p2", "exl2"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_reaches_only_its_own_row(kind, poison):
    matrix, x = random_matrix(kind, (32, 256)), torch.randn(3, 256)
    x[1, 77], x[2] = poison, 0
    y = cpu.linear(x, matrix, None, False)
    assert y[0].isfinite().all() and not y[1].isfinite().any() and not y[2].any()
    assert not cpu.linear(x[1:2], matrix, None, False).isfinite().any()


@pytest.mark.parametrize("usual", [True, False])
def test_every_nested_scale_code(usual):
    layout = Layout("nf4", "table4", 32, scales="nested")
    nested_map = nested_table() if usual else torch.randn(256)
    header = [torch.tensor([0.0, 1.0]).repeat(256, 1), torch.arange(256, dtype=torch.uint8)[:, None]]
    rows = planar.join_rows(layout, header, torch.zeros(256, 16, dtype=torch.uint8))
    matrix = PackedMatrix(layout, rows, join_sections(layout, table=torch.ones(16), nested_map=nested_map))
    torch.testing.assert_close(cpu.linear(torch.eye(32)[:1], matrix, None, False)[0], nested_map, rtol=1e-5, atol=0)


def test_a_symmetric_grid_in_another_order():
    matrix = random_matrix("higgs4_mirrored", (64, 256))
    matrix.section("table").neg_()
    check_product(matrix, decode(matrix), torch.randn(1, 256))


def test_every_float16_converts_both_ways():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(-1, 64)
    floats = cpu.dequantize(PackedMatrix(Layout("f16", "f16", 64), halves.view(torch.uint8)), torch.float32)
    torch.testing.assert_close(floats, halves.float(), rtol=0, atol=0, equal_nan=True)
    between = torch.cat([floats * 1.0003, (floats + floats.roll(1, 1)) / 2, floats * 3])
    for dtype in DTYPES:
        narrowed = cpu.dequantize(PackedMatrix(Layout("f32", "f32", 64), between.view(torch.uint8)), dtype)
        torch.testing.assert_close(narrowed, between.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("section", "value"), [("order", 256), ("order", -1), ("runs", 100), ("runs", -1), ("runs", 0)]
)
def test_damaged_tables_are_refused(section, value):
    matrix = random_matrix("exl2", (16, 256))
    matrix.section(section)[3] = value
    with pytest.raises(pw.PackweightError, match="weight's"):
        cpu.linear(torch.randn(1, 256), matrix, None, False)


@pytest.mark.parametrize("tokens", [1, 5, 300])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if not random_matrix(kind, (1, 256)).layout.rotation])
def test_large_outliers_cost_the_other_inputs_nothing(kind, tokens):
    """Each outlier's own share of the result is taken out, as its weights are small in real models."""
    matrix = random_matrix(kind, (37 if tokens == 5 else 48, columns_for(kind, 4608 if tokens == 1 else 1024)))
    weight = decode(matrix).double()
    x, outliers = torch.randn(tokens, weight.shape[1]), torch.zeros(tokens, weight.shape[1])
    outliers[:, [3, 40, 700, -1]] = torch.tensor([100.0, -60, 150, 80])
    tiled = tiling.arrange(matrix, True)
    got = cpu.linear(x + outliers, tiled, None, False) - cpu.linear(outliers, tiled, None, False)
    assert relative_error(got, x.double() @ weight.T) < FAST_TOLERANCE


@pytest.mark.parametrize("format", ["q8_0", "q4_k", "q6_k"])
@pytest.mark.parametrize(("count", "size"), [(9, 1000), (24, 30), (24, 1000), (40, 100)])
@pytest.mark.parametrize("tokens", [1, 5])
def test_many_outliers_cost_the_other_inputs_little(format, count, size, tokens):
    weight, x = pw.quantize(torch.randn(64, 4096), format), torch.randn(tokens, 4096)
    outliers = torch.zeros_like(x).index_fill(1, 65 * torch.arange(count), size)
    got = (x + outliers) @ weight.T - outliers @ weight.T
    assert relative_error(got, x @ weight.dequantize().T) < FAST_TOLERANCE
