"""A weight of each family lives its whole life on a GPU, and agrees with its twin on the CPU."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support import EXACT_TOLERANCE, relative_error
from torch import nn

import packweight as pw
from packweight.tensor.parts import flatten
from packweight.tensor.shares import share_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:.*dense copy"),
    pytest.mark.parametrize("format", ["q4_k", "nf4", "int4", "higgs4", "exl2"]),
]
DEVICE = "cuda"


def twins(format, shape=(128, 1024)):
    weight = pw.quantize(torch.randn(shape).half(), format)
    return weight.to(DEVICE), weight


def assert_same_bytes(on_gpu, on_cpu):
    (data, layouts), (expected_data, expected_layouts) = flatten(on_gpu.parts), flatten(on_cpu.parts)
    assert (on_gpu.shape, on_gpu.dtype, layouts) == (on_cpu.shape, on_cpu.dtype, expected_layouts)
    assert {tensor.device.type for tensor in (on_gpu, *data)} == {DEVICE}
    assert all(torch.equal(got.cpu(), expected) for got, expected in zip(data, expected_data, strict=True))


def test_quantizing_and_requantizing(format):
    dense, x = torch.randn(2, 32, 256).half(), torch.randn(64, 256)
    options = {} if format in ("nf4", "int4") else {"calibration": x.to(DEVICE)}
    weight = pw.quantize(dense.to(DEVICE), format, **options)
    assert weight.device.type == DEVICE
    error = relative_error(pw.quantize(dense, format, **options).dequantize(), dense)
    assert relative_error(weight.cpu().dequantize(), dense) == pytest.approx(error, rel=0.01)
    weight.copy_(-dense)
    assert weight.device.type == DEVICE and relative_error(weight.cpu().dequantize(), -dense) < 1.1 * error


def test_a_module_moves_there_and_back(format, tmp_path):
    pw.save({"a.weight": twins(format)[1]}, path := tmp_path / ("a.gguf" if format == "q4_k" else "a"))
    untiled = pw.load(path)["a.weight"]
    layer = nn.Linear(1024, 128, bias=False, device="meta")
    layer.weight = nn.Parameter(untiled.clone())
    assert_same_bytes(layer.to(DEVICE).weight, untiled.tiled())
    assert_same_bytes(copy.deepcopy(layer).weight, untiled.tiled())
    assert torch.equal(layer.cpu().weight.dequantize(), untiled.dequantize())


def test_cutting_and_joining(format):
    on_gpu, on_cpu = twins(format)
    for operation in (
        lambda w: w[3:37],
        lambda w: w[torch.tensor([39, 0, -2])],
        lambda w: w[torch.tensor([39, 0, -2], device=w.device)],
        lambda w: torch.cat(w.split([1, 30, 97])[::-1]),
        lambda w: torch.stack([w, w])[1],
        lambda w: w.view(2, 2, 32, -1).transpose(1, 2).reshape(128, -1),
        lambda w: share_of(w, 1, 1, 2),
    ):
        assert_same_bytes(operation(on_gpu), operation(on_cpu))


def test_pickling_and_saving(format, tmp_path):
    on_gpu, on_cpu = twins(format)
    for weight, location in ((on_gpu, None), (on_cpu, DEVICE)):
        torch.save(weight, file := io.BytesIO())
        assert_same_bytes(torch.load(io.BytesIO(file.getvalue()), location, weights_only=True), on_cpu)
    path = tmp_path / ("a.gguf" if format == "q4_k" else "a")
    with torch.device(DEVICE):
        pw.save({"a.weight": on_gpu, "norm": torch.ones(3)}, path)
        state = pw.load(path)
    assert torch.equal(state["a.weight"].dequantize(torch.float16), on_cpu.dequantize())
    assert state["norm"].tolist() == [1, 1, 1]


def test_forward_and_backward_never_wait_for_the_device(format):
    on_gpu, on_cpu = twins(format)
    dense, ids = on_cpu.dequantize(torch.float32).to(DEVICE), torch.tensor([5, 127], device=DEVICE)
    x, grad = torch.randn(3, 1024, device=DEVICE, requires_grad=True), torch.randn(3, 128, device=DEVICE).half()

    def step():
        with pw.precision("exact"), torch.autocast(DEVICE, torch.float16):
            y = F.linear(x, on_gpu)
        return y, torch.autograd.grad(y, x, grad)[0], F.embedding(ids, on_gpu)

    step()  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for got, expected in zip(results, (x @ dense.T, grad.float() @ dense, dense[ids]), strict=True):
        assert relative_error(got, expected) < EXACT_TOLERANCE[torch.float16]
