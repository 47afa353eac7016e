"""Compiles the kernels for the A100 and the H100, which needs no GPU, and reads the machine code.

PACKWEIGHT_ALL_KERNELS=1 compiles every loop for every kind of weight and both targets.
"""

import itertools
import os
from dataclasses import replace

import pytest
import torch
from triton_support import check_resources, compiling_for, count, longest_loop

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
    "gemv": product(1, dtype=torch.float32),
    "gemv_exact": product(1, dtype=torch.float32, mode="exact"),
    "gemv_grouped": product(1, dtype=torch.float32),
    "gemv_untiled": product(1),
    "gemm_16": product(16),
    "gemm_64": product(64, dtype=torch.float16, mode="exact"),
    "gemm_256": product(256),
    "gemm_exact": product(16, dtype=torch.float32, mode="exact"),
    "gemm_untiled": product(64),
    "gemm_transposed": product(256, transposed=True),
    "gemm_transposed_grouped": product(16, transposed=True),
    "dequantize": lambda matrix: backend.dequantize(matrix, torch.bfloat16),
    "gather": lambda matrix: backend.gather(matrix, torch.zeros(4, dtype=torch.int64), torch.float32),
}

# Every loop, and every family of decoders on each target.
COVERING = [
    ("q3_k", "skinny", 80),
    ("iq2_xs", "skinny_exact", 90),
    ("higgs4_p2", "skinny_grouped", 90),
    ("q5_k", "gemv", 80),
    ("nf4", "gemv_exact", 80),
    ("mxfp4", "gemv_grouped", 90),
    ("tq1_0", "gemv_untiled", 90),
    ("q4_k", "gemm_16", 80),
    ("exl2", "gemm_16", 90),
    ("iq4_xs", "gemm_64", 80),
    ("q6_k", "gemm_256", 90),
    ("q4_k", "gemm_256", 80),
    ("q5_1", "gemm_exact", 80),
    ("f8_e4m3_scaled", "gemm_untiled", 80),
    ("q4_k", "gemm_transposed", 90),
    ("iq1_m", "gemm_transposed_grouped", 80),
    ("higgs3_p2", "dequantize", 90),
    ("f16", "gather", 90),
]
CASES = list(itertools.product(KINDS, LOOPS, (80, 90))) if os.environ.get("PACKWEIGHT_ALL_KERNELS") else COVERING


def compiled(capability, kind, loop):
    matrix = random_matrix(kind, (2, 1, COLUMNS) if "grouped" in loop else (1, COLUMNS))
    rows = matrix.rows.new_empty(*matrix.shape[:-2], ROWS, matrix.layout.row_bytes)
    with compiling_for(capability) as kernels:
        LOOPS[loop](replace(matrix, layout=replace(matrix.layout, tiled="untiled" not in loop), rows=rows))
    return {kernel.name: kernel for kernel in kernels}


@pytest.mark.parametrize(("kind", "loop", "capability"), CASES)
def test_no_register_spills_and_products_use_tensor_cores(kind, loop, capability):
    kernels = compiled(capability, kind, loop)
    assert kernels
    for kernel in kernels.values():
        check_resources(kernel)
    if loop.startswith("skinny"):
        assert count(longest_loop(kernels["_skinny"]), "HMMA")
    if loop.startswith("gemm"):
        assert count(longest_loop(kernels["_gemm"]), "HGMMA" if capability == 90 else "HMMA")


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


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
def test_sixteen_tokens_take_wide_loads_and_few_instructions(kind):
    loop = longest_loop(compiled(90, kind, "gemm_16")["_gemm"])
    assert loop.total() <= 5 * 128
    assert count(loop, "LDG|STS") == count(loop, r"LDG.E.(64|128)|STS.128")
    assert count(loop, "HGMMA") == 16


def test_the_number_of_tokens_causes_no_new_compilation(monkeypatch):
    hashes = set()
    for tokens in (9, 11, 16):
        monkeypatch.setitem(LOOPS, "gemm_16", product(tokens))
        hashes.add(compiled(90, "q4_0", "gemm_16")["_gemm"].hash)
    assert len(hashes) == 1


@pytest.mark.parametrize("loop", ["skinny", "gemv", "gemm_transposed"])
def test_sizes_of_one_compile(loop, monkeypatch):
    """Triton turns an argument that equals 1 into a constant, which has fewer methods than a tensor."""
    monkeypatch.setitem(globals(), "ROWS", 1)
    monkeypatch.setitem(globals(), "COLUMNS", 1)
    assert len(compiled(80, "exl2", loop)) == 2
