import copy
import gc
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from support import DATA, relative_error
from tensor_support import KINDS, assert_holds, random_weight
from torch import nn

import packweight as pw

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = [
    ("q8_0", {}),
    ("nf4", {}),
    ("nf4", {"blocksize": 128, "nested": False}),
    ("int4", {}),
    ("higgs4", {}),
    ("higgs3", {"p": 1, "group_size": 64, "hadamard_size": 128}),
    ("exl2", {"bits": 5.0}),
]


@pytest.mark.parametrize("shape", [(8, 64), (2, 8, 64), (8, 16, 2, 2), (8, 16, 1, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_quantize_keeps_shape_and_dtype(shape, dtype):
    dense = torch.randn(shape, dtype=dtype, requires_grad=True)
    weight = pw.quantize(dense, "Q8_0")
    assert (weight.format, weight.dtype, weight.nbytes) == ("q8_0", dtype, dense.numel() // 32 * 34)
    assert relative_error(weight.dequantize(), dense) < 0.01
    assert relative_error(pw.quantize(weight, "int8").dequantize(), dense) < 0.02


@pytest.mark.parametrize(
    ("tensor", "format", "message"),
    [
        (torch.ones(4, 32), "q9", "unknown format 'q9'; the formats are (?!.*iq1_s)"),
        (torch.ones(4, 32), "Q4_K_M", r"did you mean q4_k\?.*quantize_model"),
        (torch.ones(4, 32, dtype=torch.int32), "q8_0", "int32"),
        ([[1.0] * 32], "q8_0", "list"),
        (torch.ones(32), "q8_0", "dimensions"),
        (torch.ones(0, 32), "q8_0", "empty"),
        (torch.ones(4, 32, device="meta"), "q8_0", "meta"),
        (torch.full((4, 32), torch.nan), "nf4", "NaN"),
        (torch.full((4, 32), -torch.inf), "nf4", "infinite"),
        (torch.full((4, 32), 1e300, dtype=torch.float64), "nf4", "infinite"),
    ],
)
def test_quantize_refuses_bad_input(tensor, format, message):
    with pytest.raises(pw.PackweightError, match=message):
        pw.quantize(tensor, format)


@pytest.mark.parametrize(("format", "options"), FORMATS)
def test_arithmetic_requantizes_in_the_same_layout(format, options):
    weight = nn.Parameter(pw.quantize(torch.randn(32, 256).half(), format, **options))
    before, layout, delta = weight.dequantize(), weight.parts[0].layout, 3 * torch.randn(32, 256)
    snapshot = weight.float()
    weight.data += delta
    assert relative_error(weight.dequantize(), before + delta) < 0.25
    assert weight.parts[0].layout == layout or (format == "exl2" and abs(weight.nbytes / snapshot.nbytes - 1) < 0.03)
    assert torch.equal(snapshot.dequantize(torch.float16), before)


@pytest.mark.parametrize("shape", [(20, 64), (2, 20, 64)])
def test_a_float8_weight_keeps_a_scale_when_it_is_written_to(shape, tmp_path):
    scales = torch.tensor([1e-5, 1e3][: len(shape) - 1])
    pw.save({"a.weight": torch.randn(shape).to(torch.float8_e4m3fn), "a.scale": scales}, tmp_path / "a.gguf")
    weight = pw.load(tmp_path / "a.gguf")["a.weight"]
    expected = 3 * weight.dequantize()
    pw.save({"a.weight": weight.mul_(3)}, tmp_path / "a.gguf")
    assert max(map(relative_error, pw.load(tmp_path / "a.gguf")["a.weight"].dequantize(), expected)) < 0.05


def test_an_update_that_rounding_swallows_warns():
    weight = pw.quantize(torch.randn(32, 256), "q4_0")
    with pytest.warns(UserWarning, match="lost"):
        weight.data += 1e-3 * torch.randn(32, 256)


@pytest.mark.parametrize(
    "write",
    [
        lambda w, dense: w.copy_(dense),
        lambda w, dense: w.detach().copy_(dense),
        lambda w, dense: setattr(w, "data", dense),
        lambda w, dense: w.data.mul_(0).add_(dense),
    ],
)
def test_dense_values_are_quantized_part_by_part(write):
    joined = torch.cat([pw.quantize(torch.randn(20, 64), format) for format in ("q8_0", "int8")])
    weight, dense = nn.Parameter(joined.t()), torch.randn(64, 40)
    write(weight, dense)
    assert weight.format == "q8_0+int8"
    assert_holds(
        weight, torch.cat([pw.quantize(dense.T[:20], "q8_0"), pw.quantize(dense.T[20:], "int8")]).dequantize().T
    )


def test_a_write_to_blocks_that_cross_rows():
    weight, dense = pw.quantize(torch.randn(30, 50), "nf4"), torch.randn(30, 50)
    assert relative_error(weight.copy_(dense).dequantize(), dense) < 0.12


@pytest.mark.parametrize("kind", KINDS)
def test_other_writes_raise_and_change_nothing(kind):
    weight, dense = random_weight(kind)
    for write in (
        lambda: weight.data.zero_(),
        lambda: nn.init.normal_(weight),
        lambda: weight.__setitem__(0, 1.0),
        lambda: weight[:16].copy_(dense[:16]),
        lambda: weight.t().add_(1),
        lambda: weight.view(-1).data.mul_(2),
        lambda: torch.add(dense, 1, out=weight),
        lambda: torch._foreach_add_([weight], 1),
        lambda: weight.copy_(weight[:8]),
        lambda: weight.add_(torch.nan),
        lambda: setattr(weight, "data", torch.zeros(3)),
    ):
        with pytest.raises(pw.PackweightError):
            write()
    assert_holds(weight, dense)


def test_a_write_never_changes_the_file_and_dropping_releases_it(tmp_path):
    path = Path(shutil.copy(DATA / "gguf/files/version2.gguf", tmp_path))
    original, state = path.read_bytes(), pw.load(path)
    assert any(isinstance(tensor, pw.PackedTensor) for tensor in state.values())
    for tensor in state.values():
        tensor.mul_(0)
        assert not tensor.dequantize().any()
    del state, tensor
    gc.collect()
    assert path.read_bytes() == original
    maps = Path("/proc/self/maps")
    assert not maps.exists() or str(path) not in maps.read_text()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_view_that_had_to_be_decoded_refuses_writes(mode):
    warnings.filterwarnings("ignore", ".*dense copy")
    weight, dense = random_weight("q4_k")
    writes = [
        lambda: weight[:, 0].zero_(),
        lambda: weight.data[:, :8].mul_(2),
        lambda: weight[:, :8].__iadd__(1),
        lambda: weight[:, :8].__setitem__(0, 1),
        lambda: weight[:, :8].t()[0].data.copy_(torch.ones(40)),
        lambda: weight.split(4, dim=1)[1].zero_(),
        lambda: torch.nn.init.normal_(weight.diagonal()),
        lambda: torch.neg(dense[:, 0], out=weight[:, 0]),
    ]
    with mode():
        for write in writes:
            with pytest.raises(pw.PackweightError, match="would not reach"):
                write()
        assert type(weight[:, :8].clone().zero_()) is type((weight[:, :8] + 1).zero_()) is torch.Tensor
        assert (weight[:, :8].numpy() == dense[:, :8].numpy()).all()


def test_a_decoded_view_is_copied_and_trained_like_any_tensor():
    warnings.filterwarnings("ignore", ".*dense copy")
    weight, dense = random_weight("q4_k")
    for other in (copy.deepcopy(weight[:, :8]), pickle.loads(pickle.dumps(weight[:, :8]))):
        assert type(other) is torch.Tensor and torch.equal(other, dense[:, :8])
    parameter = torch.nn.Parameter(weight[:, :8])
    parameter.t()[0].sum().backward()
    torch.optim.SGD([parameter], lr=1).step()
    assert torch.equal(parameter[:, 0], dense[:, 0] - 1)
    assert torch.nn.functional.linear(weight.as_strided((2, 256), (1, 2)), weight).shape == (2, 40)


def test_a_budget_that_cannot_be_met_is_reported():
    with pytest.warns(UserWarning, match=r"at least 3\.16 bits .* bits=2\.5"):
        pw.quantize(torch.randn(32, 256), "exl2", bits=2.5)
