"""What is checked before a kernel runs, which kernels run, and where their weights lie."""

import mmap
import runpy
import weakref
from dataclasses import replace

import pytest
import torch
from support import relative_error

import packweight as pw
from packweight import kernels
from packweight.formats.decode import decode
from packweight.formats.synthetic import random_matrix
from packweight.kernels import backends, memory

MATRIX, STACK = random_matrix("q4_0", (5, 64)), random_matrix("q4_0", (2, 5, 64))
X, ones = torch.ones(3, 64), torch.ones


def grouped(counts, x=X, stack=STACK):
    return kernels.grouped_linear(x, stack, torch.tensor(counts))


def gather(ids, matrix=MATRIX):
    return kernels.gather(matrix, torch.tensor(ids), torch.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.linear(ones(3, 32), MATRIX), "should be 64"),
        (lambda: kernels.linear(X, MATRIX, transposed=True), "should be 5"),
        (lambda: kernels.linear(ones(()), MATRIX), "should be 64"),
        (lambda: kernels.linear(X.double(), MATRIX), "not torch.float64"),
        (lambda: kernels.linear(X.to("meta"), MATRIX), "its input is on meta"),
        (lambda: kernels.linear(X, STACK), "needs a 2-D weight"),
        (lambda: kernels.linear(X, MATRIX, ones(4)), "bias should have shape"),
        (lambda: kernels.linear(X, MATRIX, ones(5, device="meta")), "bias should have shape"),
        (lambda: kernels.dequantize(MATRIX, torch.int8), "not torch.int8"),
        (lambda: gather([0, 5]), "index 5 is outside"),
        (lambda: gather([-1]), "index -1 is outside"),
        (lambda: gather([0], replace(MATRIX, rows=MATRIX.rows[:0])), "table of 0 rows"),
        (lambda: gather([0.0]), "int32 or int64"),
        (lambda: gather([0], STACK), "needs a 2-D weight"),
        (lambda: grouped([1, 1]), "add up"),
        (lambda: grouped([4, -1]), "add up"),
        (lambda: grouped([2**63 - 1, 2**63 - 1]), "add up"),
        (lambda: grouped([3]), "one count each"),
        (lambda: grouped([1, 0], x=X[None]), "2-D input"),
        (lambda: grouped([1.0, 2.0]), "int32 or int64"),
        (lambda: grouped([1, 2], stack=MATRIX), "needs a 3-D weight"),
    ],
)
def test_operands_that_do_not_fit_are_refused(call, message):
    with pytest.raises(pw.PackweightError, match=message):
        call()


def test_strides_and_the_dtypes_of_biases_and_indices_are_converted():
    x, bias, weight = torch.randn(64, 2, 3).permute(2, 1, 0), torch.randn(10).double()[::2], decode(MATRIX)
    with pw.precision("exact"):
        assert relative_error(kernels.linear(x, MATRIX, bias), x @ weight.T + bias) < 1e-5
    ids = torch.tensor([[4, 0], [2, 2]], dtype=torch.int32).T
    assert torch.equal(kernels.gather(MATRIX, ids, torch.float32), weight[ids])


def test_empty_and_meta_operands_reach_no_kernel(monkeypatch):
    monkeypatch.setattr(kernels, "backend_for", None)
    no_rows, meta = replace(MATRIX, rows=MATRIX.rows[:0]), replace(MATRIX, rows=MATRIX.rows.to("meta"))
    assert kernels.linear(ones(2, 0, 64), MATRIX).shape == (2, 0, 5)
    assert kernels.linear(X, no_rows).shape == (3, 0)
    assert torch.equal(kernels.linear(ones(3, 0), no_rows, ones(64), transposed=True), X)
    assert kernels.linear(X.to("meta"), meta).shape == (3, 5)
    assert grouped([0, 0], x=X[:0]).shape == (0, 5)
    assert kernels.gather(MATRIX, torch.zeros(0, 2, dtype=torch.long), torch.half).shape == (0, 2, 64)
    assert kernels.dequantize(meta, torch.half).shape == (5, 64)
    assert kernels.arrange(meta, tiled=True).layout.tiled


def test_freed_bytes_are_refused():
    matrix = replace(MATRIX, rows=MATRIX.rows.clone())
    matrix.rows.untyped_storage().resize_(0)
    with pytest.raises(pw.PackweightError, match="freed"):
        kernels.linear(X, matrix)
    with pytest.raises(pw.PackweightError, match="freed"):
        kernels.arrange(matrix, tiled=True)


choose = backends.backend_for.__wrapped__  # without the process's remembered choice


@pytest.mark.parametrize(("value", "name"), [("", "cpu"), ("portable", "cpu"), (" Reference ", "reference")])
def test_the_variable_chooses_the_kernels(value, name, monkeypatch):
    monkeypatch.setenv(backends.VARIABLE, value)
    monkeypatch.setattr(backends.importlib, "import_module", str)
    assert choose("cpu") == f"packweight.kernels.{name}"


def test_an_unknown_choice_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv(backends.VARIABLE, "sse2")
    with pytest.raises(pw.PackweightError, match=r"sse2.*avx2"):
        choose("cpu")


@pytest.mark.parametrize("name", backends.CPU_PATHS)
def test_a_path_is_taken_or_refused(name, monkeypatch):
    cpu = choose("cpu")
    before = cpu.path()
    monkeypatch.setenv(backends.VARIABLE, name)
    try:
        if name in cpu.native.paths():
            assert runpy.run_path(cpu.__file__)["path"]() == name
        else:
            with pytest.raises(pw.PackweightError, match="can only run"):
                runpy.run_path(cpu.__file__)
    finally:
        cpu.native.use_path(before)


def test_the_reference_is_never_taken_silently(monkeypatch):
    monkeypatch.delenv(backends.VARIABLE, raising=False)
    with pytest.warns(UserWarning, match="slow reference kernels on mps"):
        assert choose("mps").__name__.endswith(".reference")


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="weights are ordinary tensors here")
def test_weights_share_a_mapping_and_give_their_pages_back(monkeypatch):
    monkeypatch.setattr(memory, "_slabs", memory._Slabs())
    first, second, third = (memory.weight_memory((3, 30_001)).fill_(value) for value in (1, 2, 3))
    slab, view = weakref.ref(memory._slabs._current()), first[1]
    start = second.data_ptr() - first.data_ptr()
    assert start % mmap.PAGESIZE == 0 and slab()[start] == 2
    del first, second
    assert not any(slab()[start : start + 90_003]) and (view == 1).all() and (third == 3).all()
    del view, third
    assert slab() is None


@pytest.mark.parametrize("shape", [(0, 18), (5, 18), (2, 3, 1 << 16), (1, (256 << 20) + 1)])
def test_weight_memory_of_any_size(shape):
    with torch.device("meta"):
        tensor = memory.weight_memory(shape)
    assert tensor.shape == shape and tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.is_contiguous()
