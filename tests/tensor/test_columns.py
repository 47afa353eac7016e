import io

import pytest
import torch
import torch.nn.functional as F
from support import FAST_TOLERANCE, relative_error
from tensor_support import assert_holds, random_weight

import packweight as pw
from packweight.formats.decode import decode
from packweight.formats.synthetic import KINDS
from packweight.tensor.shares import share_edges, share_of


def assert_multiplies(weight, dense):
    for rows in (1, 20):
        x = torch.randn(rows, dense.shape[1], requires_grad=True)
        bias, grad = torch.randn(len(dense)), torch.randn(rows, len(dense))
        with pw.precision("exact"):
            y = F.linear(x, weight, bias)
            assert relative_error(y, F.linear(x, dense, bias)) < 1e-5
            assert relative_error(torch.autograd.grad(y, x, grad)[0], grad @ dense) < 1e-5
    for got in (F.linear(x, weight), torch.stack([F.linear(row, weight) for row in x])):
        assert relative_error(got, F.linear(x, dense)) < FAST_TOLERANCE


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not KINDS[kind].get("ordered")] + ["q4_k+nf4"])
def test_whole_blocks_of_columns_stay_packed(kind):
    weight, dense = random_weight(kind, (36, 768))
    assert_holds(weight[:, 256:], dense[:, 256:])
    assert_holds(weight.T[:512], dense.T[:512])
    stack, dense = random_weight(kind, (2, 4, 512))
    assert_holds(stack[..., 256:], dense[..., 256:])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gptq_act_order"] + ["q4_k+exl2"])
def test_shares_of_inputs_multiply_as_the_dense_ones_do(kind):
    # 19 blocks of 256, so the cut falls inside one.
    weight, dense = random_weight(kind, (18, 4864))
    for rank, (start, stop) in enumerate(share_edges(4864, 2)):
        share = share_of(weight, 1, rank, 2)
        assert_holds(share, dense[:, start:stop])
        assert_multiplies(share, dense[:, start:stop])
        assert "exl2" in kind or share.parts[0].rows.nbytes < 0.55 * weight.nbytes


@pytest.mark.parametrize(
    ("kind", "columns", "ranks"), [("int4", 70, 3), ("bf16", 50, 2), ("nf4", 288, 3), ("exl2", 256, 7)]
)
def test_odd_shares(kind, columns, ranks):
    weight, dense = random_weight(kind, (20, columns))
    for rank, (start, stop) in enumerate(share_edges(columns, ranks)):
        share, expected = share_of(weight.T, 0, rank, ranks).T, dense[:, start:stop]
        assert_multiplies(share, expected)
        torch.testing.assert_close(F.embedding(torch.tensor([3, 19]), share), expected[[3, 19]])
        torch.testing.assert_close(decode(share.parts[0]), expected)
        torch.save(share, file := io.BytesIO())
        assert_holds(torch.load(io.BytesIO(file.getvalue())), expected)


def test_act_order_is_split_only_by_outputs():
    weight, dense = random_weight("gptq_act_order", (32, 512))
    assert_multiplies(share_of(weight, 0, 1, 2), dense[16:])
    with pytest.raises(pw.PackweightError, match="scatter its inputs"):
        share_of(weight, 1, 0, 2)


def test_a_share_of_each_experts_inputs():
    stack, dense = random_weight("q8_0", (3, 20, 800))
    x, counts = torch.randn(5, 400, requires_grad=True), torch.tensor([2, 0, 3])
    with pw.precision("exact"):
        got, expected = (pw.grouped_linear(x, w, counts) for w in (share_of(stack, 2, 1, 2), dense[..., 400:]))
    assert relative_error(got, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, expected))) < 1e-4


@pytest.mark.parametrize(("group", "most"), [(32, 0.8), (128, 0.62)])
def test_an_exl2_share_keeps_its_groups(group, most):
    weight = pw.quantize(torch.randn(256, 1024), "exl2", recipe=[(4, 1.0, group)], calibration=torch.randn(64, 1024))
    for rank, dense in enumerate(weight.dequantize().chunk(2, dim=1)):
        share = share_of(weight, 1, rank, 2)
        assert torch.equal(share.dequantize(), dense)
        assert share.nbytes < most * weight.nbytes


@pytest.mark.parametrize("format", ["q4_k", "nf4", "int4", "higgs4"])
def test_whole_blocks_can_be_saved(format, tmp_path):
    weight = pw.quantize(
        torch.randn(128, 1024, dtype=torch.float16), format, **({"hadamard_size": 256} if "higgs" in format else {})
    )
    path = tmp_path / ("cut.gguf" if format == "q4_k" else "cut")
    pw.save({"layer.weight": weight[:, 256:768]}, path, extended=True)
    assert torch.equal(pw.load(path)["layer.weight"].dequantize(torch.float16), weight.dequantize()[:, 256:768])


@pytest.mark.parametrize(("kind", "name"), [("q8_0", "cut.gguf"), ("exl2", "cut")])
def test_no_file_holds_a_cut_through_blocks(kind, name, tmp_path):
    share = share_of(random_weight(kind, (32, 800))[0], 1, 0, 2)
    with pytest.raises(pw.PackweightError, match="one rank's share"):
        pw.save({"layer.weight": share}, tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "shape", "viewed_as", "dim", "reason"),
    [
        ("q4_k", (8, 768), None, 1, "input 384 falls inside a q4_k block of 256"),
        ("higgs4_p2", (8, 384), None, 1, "inside a higgs4_p2 rotation of 128"),
        ("exl2", (2, 8, 256), None, 2, "its own order"),
        ("q8_0", (1, 256), None, 0, "would get nothing"),
        ("nf4", (5, 64), (8, 40), 1, "run on from one row"),
    ],
)
def test_an_impossible_split_says_why_on_every_rank(kind, shape, viewed_as, dim, reason):
    weight, _ = random_weight(kind, shape, viewed_as=viewed_as)
    for rank in (0, 1):
        with pytest.raises(pw.PackweightError, match=reason):
            share_of(weight, dim, rank, 2)


@pytest.mark.parametrize("chunk", [torch.chunk, torch.Tensor.chunk])
def test_chunks_are_packed_or_refused(chunk):
    weight, dense = random_weight("exl2", (5, 256))
    for count, dim in ((2, 1), (3, -1), (4, 0), (9, 0), (1, 1)):
        for got, expected in zip(chunk(weight, count, dim), chunk(dense, count, dim), strict=True):
            assert_holds(got, expected)
    with pytest.raises(pw.PackweightError, match=r"inside a q4_k block of 256.*dequantize"):
        chunk(random_weight("q4_k")[0], 2, 1)


def test_inputs_cannot_be_padded():
    with pytest.raises(pw.PackweightError, match="cannot be padded along dimension 1"):
        F.pad(random_weight("q8_0")[0], (0, 32))
