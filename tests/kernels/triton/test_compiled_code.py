"""Compiles the kernels for five generations of GPUs, which needs no GPU, and reads the machine code.

PACKWEIGHT_ALL_KERNELS=1 compiles every loop for every kind of weight and every target.
"""

import itertools
import os
import re
from dataclasses import replace

import pytest
import torch
from triton_support import (
    SHARED_MEMORY,
    check_resources,
    check_wgmma_operands,
    compiling_for,
    count,
    longest_loop,
    loops,
    steps,
)

from packweight.formats.synthetic import KINDS, random_matrix
from packweight.kernels.precision import precision

triton = pytest.importorskip("triton")

from packweight.kernels import triton as backend  # noqa: E402

ROWS, COLUMNS = 14336, 4096


def product(tokens, transposed=False, dtype=torch.bfloat16, mode="fast"):
    def call(matrix):
        x = torch.empty(tokens, ROWS if transposed else COLUMNS, dtype=dtype)
        with precision(mode):
            if matrix.rows.dim() == 3:
                backend.grouped_linear(x, matrix, torch.zeros(2, dtype=torch.int64), transposed)
            else:
                backend.linear(x, matrix, torch.empty(COLUMNS if transposed else ROWS, dtype=dtype), transposed)

    return call


LOOPS = {
    "skinny": product(1),
    "skinny_exact": product(8, mode="exact"),
    "skinny_grouped": product(1, dtype=torch.float16),
    "skinny_16": product(16),
    "skinny_16_exact": product(16, dtype=torch.float16, mode="exact"),
    "gemv": product(1, dtype=torch.float32),
    "gemv_exact": product(1, dtype=torch.float32, mode="exact"),
    "gemv_grouped": product(1, dtype=torch.float32),
    "gemv_untiled": product(1),
    "gemm_32_grouped": product(64),
    "gemm_64": product(64, dtype=torch.float16, mode="exact"),
    "gemm_256": product(256),
    "gemm_exact": product(16, dtype=torch.float32, mode="exact"),
    "gemm_untiled": product(64),
    "gemm_transposed": product(256, transposed=True),
    "gemm_transposed_grouped": product(16, transposed=True),
    "dequantize": lambda matrix: backend.dequantize(matrix, torch.bfloat16),
    "gather": lambda matrix: backend.gather(matrix, torch.zeros(4, dtype=torch.int64), torch.float32),
}

# Every loop and every family of decoders, and the loops that models spend their time in on every target.
COVERING = [
    ("q3_k", "skinny", 80),
    ("q4_0", "skinny", 86),
    ("nf4", "skinny", 89),
    ("q4_k", "skinny", 120),
    ("iq2_xs", "skinny_exact", 90),
    ("awq", "skinny", 90),
    ("awq", "skinny_16", 80),
    ("fp8_block", "skinny", 89),
    ("higgs4_p2", "skinny_grouped", 90),
    ("q4_k", "skinny_16", 80),
    ("int4", "skinny_16", 86),
    ("q8_0", "skinny_16_exact", 89),
    ("exl2", "skinny_16", 90),
    ("q4_0", "skinny_16", 120),
    ("q5_k", "gemv", 80),
    ("nf4", "gemv_exact", 89),
    ("mxfp4", "gemv_grouped", 120),
    ("tq1_0", "gemv_untiled", 90),
    ("iq4_xs", "gemm_64", 80),
    ("q4_k", "gemm_256", 86),
    ("mxfp4", "gemm_32_grouped", 89),
    ("q6_k", "gemm_256", 90),
    ("q4_k", "gemm_256", 120),
    ("q5_1", "gemm_exact", 80),
    ("f8_e4m3_scaled", "gemm_untiled", 120),
    ("q4_k", "gemm_transposed", 90),
    ("iq1_m", "gemm_transposed_grouped", 86),
    ("higgs3_p2", "dequantize", 90),
    ("f16", "gather", 120),
]
CASES = list(itertools.product(KINDS, LOOPS, SHARED_MEMORY)) if os.environ.get("PACKWEIGHT_ALL_KERNELS") else COVERING


def empty_matrix(kind, rows, experts=(), tiled=True):
    matrix = random_matrix(kind, (*experts, 1, COLUMNS))
    data = matrix.rows.new_empty(*experts, rows, matrix.layout.row_bytes)
    return replace(matrix, layout=replace(matrix.layout, tiled=tiled), rows=data)


def compiled(capability, kind, loop):
    with compiling_for(capability) as kernels:
        LOOPS[loop](empty_matrix(kind, ROWS, (2,) if "grouped" in loop else (), "untiled" not in loop))
    return {kernel.name: kernel for kernel in kernels}


def registers(operands):
    return [int(number) for number in re.findall(r"\bR(\d+)", operands)]


def weight_loads(code, pattern):
    """The place of each such load in the first of two passes, and of the first use of what it loads."""
    for place, (name, operands) in enumerate(code[: len(code) // 2]):
        if re.fullmatch(pattern, name):
            first = registers(operands)[0]
            loaded = set(range(first, first + (4 if "128" in name else 2 if "64" in name else 1)))
            reads = (
                registers(text if name[:2] == "ST" else text.partition(",")[2]) for name, text in code[place + 1 :]
            )
            yield place, place + 1 + next(i for i, read in enumerate(reads) if loaded.intersection(read))


@pytest.mark.parametrize(("kind", "loop", "capability"), CASES)
def test_no_register_spills_and_products_use_tensor_cores(kind, loop, capability):
    kernels = compiled(capability, kind, loop)
    assert kernels
    for kernel in kernels.values():
        check_resources(kernel)
    if loop.startswith("skinny"):
        assert count(longest_loop(kernels["_skinny"]), "HMMA")
    if loop.startswith("gemm"):
        kernel = kernels.get("_register_gemm") or kernels["_gemm"]
        assert count(longest_loop(kernel), "HGMMA" if capability == 90 else "HMMA")
        check_wgmma_operands(kernel)


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiler_accepts_every_decoder(kind, monkeypatch):
    """The interpreter allows any Python. This stops after the compiler's front end, which is quick."""
    make_ir = triton.compiler.ASTSource.make_ir

    def verify_and_stop(*arguments):
        raise StopIteration(make_ir(*arguments).verify())

    monkeypatch.setattr(triton.compiler.ASTSource, "make_ir", verify_and_stop)
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setitem(LOOPS, "expand", lambda matrix: backend.expand(torch.empty(16, 64), matrix))
    with pytest.raises(StopIteration, match="True"):
        compiled(89, kind, "expand")


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
def test_one_token_takes_wide_loads_and_few_instructions(kind):
    loop = longest_loop(compiled(90, kind, "skinny")["_skinny"])
    assert loop.total() <= 3.5 * 8 * count(loop, "HMMA")  # each takes 8 weights from a thread
    assert count(loop, "LDG") - count(loop, r"LDG.E.(64|128)") <= 1  # float16 scales
    assert not count(loop, "I2F|BAR|STS|LDS|SHFL")


@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
def test_sixteen_levels_are_not_copied_for_each_look_up(kind):
    loop = longest_loop(compiled(90, kind, "skinny")["_skinny"])
    assert loop.total() <= 4.75 * 8 * count(loop, "HMMA")


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
@pytest.mark.parametrize("rows", [4096, 14336])
def test_one_token_asks_for_all_its_weights_before_it_waits_for_any(kind, rows, monkeypatch):
    monkeypatch.setitem(globals(), "ROWS", rows)
    kernel = compiled(90, kind, "skinny")["_skinny"]
    check_resources(kernel)
    loads, uses = zip(*weight_loads(steps(kernel), r"LDG.E(.64)?"), strict=True)
    assert len(loads) == (12 if kind == "q4_k" else 10 if rows == 4096 else 5)
    assert max(loads) < min(uses)


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
def test_sixteen_tokens_take_one_launch_wide_loads_and_few_instructions(kind):
    (kernel,) = compiled(90, kind, "skinny_16").values()
    check_resources(kernel)
    loop = longest_loop(kernel)
    assert loop.total() <= 3.75 * 4 * count(loop, "HMMA")  # two of them take 8 weights from a thread
    assert count(loop, "LDG") == count(loop, r"LDG.E.(64|128)")
    assert count(loop, "STS") == count(loop, "STS.128") == count(loop, "HMMA") // 4  # the activations alone
    assert not count(loop, "SHFL")
    code = steps(kernel)
    products = [place for place, (name, _) in enumerate(code) if name.startswith("HMMA")]
    ahead = [
        load
        for load, use in weight_loads(code, "LDG.*")
        if load < products[0] and use > products[len(products) * 3 // 8]
    ]
    assert len(ahead) == count(loop, "LDG") - count(loop, "STS")


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
@pytest.mark.parametrize("capability", [86, 90])
def test_many_tokens_take_weights_from_registers(kind, capability):
    kernel = compiled(capability, kind, "gemm_256")["_register_gemm"]
    check_resources(kernel)
    loop, code = longest_loop(kernel), steps(kernel)
    assert not count(loop, "STS|SHFL")
    assert count(loop, "LDGSTS") == count(loop, "LDGSTS.*128") > 0
    if capability == 90:
        products = [place for place, (name, _) in enumerate(code) if name.startswith("HGMMA")]
        assert all(re.match(r"\s*R\d+, R\d+, gdesc", code[place][1]) for place in products)
        assert loop.total() <= 4 * 8 * count(loop, "HGMMA")  # each takes 8 weights from a thread
        assert all(load < products[0] and products[7] < use for load, use in weight_loads(code, r"LDG\..*"))
        check_wgmma_operands(kernel)


def test_matrices_of_one_form_share_a_loop():
    matrices = [empty_matrix(kind, rows) for kind, rows in [("q4_k", 4096), ("q4_k", 1024), ("q6_k", 1024)]]
    x, bias = torch.empty(1, COLUMNS, dtype=torch.bfloat16), torch.empty(1024)
    with compiling_for(90) as kernels:
        backend.project(x.new_empty(1, 6144), x, matrices, [None, bias, bias.half()], None)
    (kernel,) = kernels
    check_resources(kernel)
    products = [sum(name.startswith("HMMA") for name, _ in loop) for loop in loops(kernel)]
    assert sorted(filter(None, products)) == [8, 16]


@pytest.mark.parametrize(("name", "counts"), [("_skinny", (9, 11, 16)), ("_register_gemm", (65, 128, 255))])
def test_the_number_of_tokens_causes_no_new_compilation(name, counts, monkeypatch):
    hashes = set()
    for tokens in counts:
        monkeypatch.setitem(LOOPS, "any", product(tokens))
        hashes.add(compiled(90, "q4_0", "any")[name].hash)
    assert len(hashes) == 1


@pytest.mark.parametrize("loop", ["skinny", "gemv", "gemm_transposed"])
def test_sizes_of_one_compile(loop, monkeypatch):
    """Triton turns an argument that equals 1 into a constant, which has fewer methods than a tensor."""
    monkeypatch.setitem(globals(), "ROWS", 1)
    monkeypatch.setitem(globals(), "COLUMNS", 1)
    assert len(compiled(80, "exl2", loop)) == 2


@pytest.mark.parametrize("loop", ["skinny", "skinny_16", "gemm_256"])
def test_a_tile_of_one_span_compiles(loop, monkeypatch):
    monkeypatch.setitem(globals(), "ROWS", 16)
    monkeypatch.setitem(globals(), "COLUMNS", 32)
    assert compiled(90, "q4_0", loop).keys() & {"_skinny", "_register_gemm"}
