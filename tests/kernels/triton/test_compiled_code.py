"""Compiles the kernels for the A100 and the H100, which needs no GPU, and reads the machine code.

PACKWEIGHT_ALL_KERNELS=1 compiles every loop for every kind of weight and both targets.
"""

import itertools
import os
import re
import subprocess
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from packweight.formats.synthetic import KINDS, random_matrix
from packweight.kernels.precision import precision

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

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


@pytest.fixture
def compiled(monkeypatch):
    """Returns the kernels that a call would launch on a GPU of this capability, compiled and not run."""
    kernels, run = [], triton.JITFunction.run

    def only_compile(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))

    def compile_for(capability, kind, loop):
        driver = SimpleNamespace(
            get_current_device=lambda: -capability,  # the key of Triton's caches, which no real device has
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        matrix = random_matrix(kind, (2, 1, COLUMNS) if "grouped" in loop else (1, COLUMNS))
        rows = matrix.rows.new_empty(*matrix.shape[:-2], ROWS, matrix.layout.row_bytes)
        kernels.clear()
        LOOPS[loop](replace(matrix, layout=replace(matrix.layout, tiled="untiled" not in loop), rows=rows))
        return {kernel.name: kernel for kernel in kernels}

    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    return compile_for


def dump(kernel, option, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"], text=True)


def longest_loop(kernel, folder):
    """How often each instruction appears in it."""
    code = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?([\w.]+)(.*?);", dump(kernel, "-sass", folder))
    jumps = [(int(target.split()[-1], 16), int(place, 16)) for place, name, target in code if name == "BRA"]
    start, stop = max(jumps, key=lambda jump: jump[1] - jump[0])
    return Counter(name for place, name, _ in code if start <= int(place, 16) <= stop)


def count(loop, pattern):
    return sum(times for name, times in loop.items() if re.match(pattern, name))


@pytest.mark.parametrize(("kind", "loop", "capability"), CASES)
def test_no_register_spills_and_products_use_tensor_cores(compiled, kind, loop, capability, tmp_path):
    kernels = compiled(capability, kind, loop)
    assert kernels
    for kernel in kernels.values():
        assert re.findall(r"STACK:(\d+)", dump(kernel, "-res-usage", tmp_path)) == ["0"]
        assert kernel.metadata.shared <= (227 if capability == 90 else 99) << 10  # 99 KiB is what consumer GPUs have
        if capability == 90:  # the kernel before may still be running
            before, wait, _ = dump(kernel, "-sass", tmp_path).partition("ACQBULK")
            assert wait
            assert not re.search("LDG|STG", before)
    if loop.startswith("skinny"):
        assert count(longest_loop(kernels["_skinny"], tmp_path), "HMMA")
    if loop.startswith("gemm"):
        assert count(longest_loop(kernels["_gemm"], tmp_path), "HGMMA" if capability == 90 else "HMMA")


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiler_accepts_every_decoder(compiled, kind, monkeypatch):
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
def test_one_token_takes_wide_loads_and_few_instructions(compiled, kind, tmp_path):
    loop = longest_loop(compiled(90, kind, "skinny")["_skinny"], tmp_path)
    assert loop.total() <= 3.5 * 8 * count(loop, "HMMA")  # each takes 8 weights from a thread
    assert count(loop, "LDG") - count(loop, r"LDG.E.(64|128)") <= 1  # float16 scales
    assert not count(loop, "I2F|BAR|STS|LDS|SHFL")


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
def test_sixteen_tokens_take_wide_loads_and_few_instructions(compiled, kind, tmp_path):
    loop = longest_loop(compiled(90, kind, "gemm_16")["_gemm"], tmp_path)
    assert loop.total() <= 5 * 128
    assert count(loop, "LDG|STS") == count(loop, r"LDG.E.(64|128)|STS.128")
    assert count(loop, "HGMMA") == 16


def test_the_number_of_tokens_causes_no_new_compilation(compiled, monkeypatch):
    hashes = set()
    for tokens in (9, 11, 16):
        monkeypatch.setitem(LOOPS, "gemm_16", product(tokens))
        hashes.add(compiled(90, "q4_0", "gemm_16")["_gemm"].hash)
    assert len(hashes) == 1


@pytest.mark.parametrize("loop", ["skinny", "gemv", "gemm_transposed"])
def test_sizes_of_one_compile(compiled, loop, monkeypatch):
    """Triton turns an argument that equals 1 into a constant, which has fewer methods than a tensor."""
    monkeypatch.setitem(globals(), "ROWS", 1)
    monkeypatch.setitem(globals(), "COLUMNS", 1)
    assert len(compiled(80, "exl2", loop)) == 2
