"""What only a real GPU can show: graphs, compilation, several devices and very large weights."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import FAST_TOLERANCE, relative_error

import packweight as pw
from packweight import kernels
from packweight.formats.synthetic import random_matrix
from packweight.formats.tiling import arrange

pytestmark = pytest.mark.gpu


def packed_and_dense(kind, shape, device="cuda"):
    packed = pw.PackedTensor([arrange(random_matrix(kind, shape), tiled=True)], dtype=torch.bfloat16)
    return packed.to(device), packed.dequantize(torch.float32).to(device)


def inputs(tokens, device="cuda"):
    return torch.randn(tokens, 512, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("kind", ["q4_k", "iq2_xs", "exl2"])
@pytest.mark.parametrize("tokens", [1, 16, 600])
def test_a_cuda_graph_follows_new_inputs_and_routing(kind, tokens):
    (weight, dense), (experts, dense_experts) = (packed_and_dense(kind, shape) for shape in [(96, 512), (2, 96, 512)])
    x, m_sizes = inputs(tokens), torch.tensor([tokens, 0], device="cuda")

    def step():
        return F.linear(x, weight) + pw.grouped_linear(x, experts, m_sizes)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    x.normal_()
    m_sizes.copy_(m_sizes.flip(0))
    graph.replay()
    assert relative_error(result, x.float() @ (dense + dense_experts[1]).T) < FAST_TOLERANCE


def test_a_remembered_kernel_serves_only_operands_like_its_own():
    weight, dense = packed_and_dense("q4_0", (96, 512))
    for dtype, offset, with_bias in 2 * list(itertools.product((torch.bfloat16, torch.float32), (0, 1), (False, True))):
        x, bias = (torch.randn(size + offset, dtype=dtype, device="cuda")[offset:] for size in (512, 96))
        got = F.linear(x, weight.to(dtype), bias if with_bias else None)
        assert relative_error(got, dense @ x.float() + with_bias * bias) < FAST_TOLERANCE


@pytest.mark.parametrize("kind", ["q4_k", "iq3_s"])
def test_torch_compile_with_reduced_overhead(kind):
    weight, dense = packed_and_dense(kind, (96, 512))
    layer = torch.compile(lambda x: F.linear(x, weight).relu(), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = inputs(2)
        assert relative_error(layer(x), (x.float() @ dense.T).relu()) < FAST_TOLERANCE


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_other_than_the_current_one():
    weight, dense = packed_and_dense("iq2_xs", (96, 512), "cuda:1")
    x = inputs(1, "cuda:1")
    assert relative_error(F.linear(x, weight), x.float() @ dense.T) < FAST_TOLERANCE


@pytest.mark.parametrize("tokens", [1, 2])
def test_offsets_beyond_32_bits(tokens):
    tile = arrange(random_matrix("q8_0", (16, 8192)), tiled=True)
    x = torch.randn(tokens, 8192, dtype=torch.float16)
    rows = torch.zeros((2**32 // tile.nbytes + 2) * 16, tile.layout.row_bytes, dtype=torch.uint8, device="cuda")
    rows[-16:] = tile.rows
    got = kernels.linear(x.cuda(), replace(tile, rows=rows))[:, -16:]
    assert relative_error(got, x.float() @ kernels.dequantize(tile, torch.float32).T) < FAST_TOLERANCE
