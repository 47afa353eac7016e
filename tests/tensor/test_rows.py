import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tensor_support import KINDS, assert_holds, random_weight

import packweight as pw

pytestmark = pytest.mark.filterwarnings("error")

MATRIX_OPERATIONS = [
    lambda w: w[16:32],
    lambda w: w[3:37],
    lambda w: w[-5:, :],
    lambda w: w[7:7],
    lambda w: w[1::3],
    lambda w: w[21],
    lambda w: w[torch.tensor([39, 0, -2, 17, 17])],
    lambda w: w[torch.tensor([[1, 30], [2, 3]])],
    lambda w: w[torch.arange(40) % 3 == 0],
    lambda w: w.index_select(0, torch.tensor([5, 25, 4], dtype=torch.int32)),
    lambda w: w.narrow(0, 4, 20),
    lambda w: torch.cat(w.chunk(3)[::-1]),
    lambda w: torch.cat(w.split([1, 30, 9])[::-1]),
    lambda w: torch.stack([w, w]),
    lambda w: F.pad(w, (0, 0, 0, 3)),
    lambda w: F.pad(w.t(), (0, 2)),
    lambda w: w.view(2, 20, -1),
    lambda w: w.view(2, 2, 10, -1).transpose(1, 2).reshape(40, -1),
    lambda w: w.view(40, 4, 8, 8)[3:9],
    lambda w: w[None].squeeze(0),
    lambda w: w.t().contiguous(),
    lambda w: w.T[:, 2:30].t(),
    lambda w: torch.cat([w.t(), w.t()], dim=1),
    lambda w: torch.stack([w.t(), w.t()]),
]
STACK_OPERATIONS = [
    lambda w: w[1],
    lambda w: w[1:],
    lambda w: w[:, 3:30],
    lambda w: w[:, 25],
    lambda w: w[:, 1::2],
    lambda w: w[torch.tensor([2, 0])],
    lambda w: w[torch.tensor(2)],
    lambda w: w[:, torch.tensor([39, 1, 2])],
    lambda w: torch.cat(w.chunk(2, dim=1)[::-1], dim=1),
    lambda w: torch.cat([w, w[:1]]),
    lambda w: torch.stack(w.unbind()[::-1]),
    lambda w: F.pad(w, (0, 0, 0, 0, 0, 2)),
    lambda w: w.flatten(0, 1),
    lambda w: w.reshape(6, 20, 256),
    lambda w: w.transpose(0, 1).contiguous(),
    lambda w: w.transpose(-1, -2).contiguous()[2],
    lambda w: w.mT[..., ::2],
]


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "operations"), [((40, 256), MATRIX_OPERATIONS), ((3, 40, 256), STACK_OPERATIONS)])
def test_row_operations_stay_packed(kind, tiled, shape, operations):
    weight, dense = random_weight(kind, shape, tiled=tiled)
    for operation in operations:
        assert_holds(operation(weight), operation(dense))


@pytest.mark.parametrize("made_inside", [False, True])
def test_row_operations_in_inference_mode(made_inside):
    with torch.inference_mode(made_inside):
        weight, dense = random_weight("nf4")
    with torch.inference_mode():
        for operation in MATRIX_OPERATIONS:
            assert_holds(operation(weight), operation(dense))


@given(st.integers(-45, 45), st.integers(-45, 45), st.integers(1, 3))
def test_any_slice(start, stop, step):
    weight, dense = random_weight("q8_0+int4", (40, 64))
    assert_holds(weight[start:stop:step], dense[start:stop:step])


def test_whole_tiles_are_views():
    weight, _ = random_weight("q4_k")
    assert weight[16:].data_ptr() == weight.data_ptr() + 16 * weight.parts[0].layout.row_bytes


def test_neighbours_merge_only_where_layout_and_tables_agree():
    q4, q8, nf4 = (random_weight(kind)[0] for kind in ("q4_k", "q8_0", "nf4"))
    other_table = random_weight("nf4", seed=1)[0]
    joined = torch.cat([q4, random_weight("q4_k", tiled=False)[0], q8, nf4, nf4.clone(), other_table])
    assert [part.shape[0] for part in joined.parts] == [80, 40, 80, 40]
    assert joined.format == "q4_k+q8_0+nf4"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_joining_promotes_the_dtype(dtype):
    weight, dense = random_weight("q8_0")
    assert torch.cat([weight.half(), weight.to(dtype)]).dtype == torch.cat([dense.half(), dense.to(dtype)]).dtype


def test_experts_of_different_formats_stack():
    (one, dense_one), (other, dense_other) = random_weight("q4_k"), random_weight("q8_0")
    assert_holds(torch.stack([one, other]), torch.stack([dense_one, dense_other]))


def test_exl2_experts_of_different_sizes_become_one_stack():
    experts = [pw.quantize(torch.randn(32, 128), "exl2", bits=bits) for bits in (3.5, 6.0)]
    stack = torch.stack(experts)
    assert [part.shape for part in stack.parts] == [(2, 32, 128)]
    assert_holds(stack, torch.stack([expert.dequantize() for expert in experts]))


def test_rows_that_cross_blocks_are_cut_at_block_boundaries():
    weight, dense = random_weight("nf4", (30, 64), viewed_as=(40, 48))
    assert_holds(torch.cat([weight[8:], weight[:7]]), torch.cat([dense[8:], dense[:7]]))


def test_bad_indices_raise():
    weight, _ = random_weight("q4_k+q8_0")
    for index in (40, -41, torch.tensor([40]), torch.tensor([-41])):
        with pytest.raises(IndexError):
            weight[index]
    with pytest.raises(pw.PackweightError, match="do not split"):
        weight.split([1, 2])
