import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import DATA, EXACT_TOLERANCE, plain_bitsandbytes, relative_error

import packweight as pw
from packweight.formats import bnb, nibbles, planar

CASES = sorted((DATA / "bnb4").glob("*.safetensors"))
each_case = pytest.mark.parametrize("file", CASES, ids=lambda file: file.stem)


def saved(weight, folder):
    pw.save({"layer.weight": weight}, folder)
    return load_file(folder / "model.safetensors")


def quant_state(tensors):
    return json.loads(bytes(next(tensor for key, tensor in tensors.items() if "quant_state" in key).tolist()))


def decoded_by_bitsandbytes(tensors):
    functional = pytest.importorskip("bitsandbytes.functional")
    fields = {key: tensor for key, tensor in tensors.items() if key.startswith("layer.weight.")}
    with plain_bitsandbytes():
        return functional.dequantize_4bit(tensors["layer.weight"], functional.QuantState.from_dict(fields, "cpu"))


@each_case
def test_golden_layers_decode_exactly_and_multiply(file):
    state = pw.load(file)
    weight, x = state["layer.weight"], state["x"].float()
    assert weight.dtype == state["expected_weight"].dtype
    assert torch.equal(weight.dequantize(), state["expected_weight"])
    weight, bias = weight.tiled().float(), state.get("layer.bias")
    with pw.precision("exact"):
        if "m_sizes" in state:
            y = pw.grouped_linear(x, weight, state["m_sizes"])
        else:
            y = F.linear(x, weight, None if bias is None else bias.float())
    assert relative_error(y, state["expected_y"]) < EXACT_TOLERANCE[torch.float32]


@each_case
def test_saving_restores_the_loaded_bytes(file, tmp_path):
    original = {key: tensor for key, tensor in load_file(file).items() if key.startswith("layer.weight")}
    again = saved(pw.load(file)["layer.weight"].tiled(), tmp_path)
    assert again.keys() == original.keys()
    for key, tensor in original.items():
        assert (again[key].dtype, again[key].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(again[key].view(torch.uint8), tensor.view(torch.uint8)), key


@each_case
def test_quantizing_agrees_with_bitsandbytes(file, tmp_path):
    golden = load_file(file)
    state, source = quant_state(golden), golden["source_weight"]
    weight = pw.quantize(source, state["quant_type"], blocksize=state["blocksize"], nested="nested_offset" in state)
    ours = saved(weight, tmp_path)
    values = [
        bnb.code_table(state["quant_type"])[torch.stack([data >> 4, data & 15]).int()]
        for data in (ours["layer.weight"], golden["layer.weight"].view(torch.uint8).view(-1, 1))
    ]
    assert (values[0] == values[1]).float().mean() > 0.995
    assert relative_error(weight.dequantize(), source) < 1.002 * relative_error(golden["expected_weight"], source)
    if "nested_offset" in state:
        assert torch.equal(ours["layer.weight.nested_quant_map"], golden["layer.weight.nested_quant_map"])


@given(
    shape=st.lists(st.sampled_from([1, 3, 7, 32, 96]), min_size=2, max_size=3) | st.just([6, 8, 2, 2]),
    blocksize=st.sampled_from(bnb.BLOCK_SIZES),
    name=st.sampled_from(["nf4", "fp4"]),
    nested=st.booleans(),
    dtype=st.sampled_from(list(EXACT_TOLERANCE)),
)
def test_bitsandbytes_decodes_what_we_save(shape, blocksize, name, nested, dtype, tmp_path_factory):
    weight = pw.quantize(torch.randn(shape).to(dtype), name, blocksize=blocksize, nested=nested)
    tensors = saved(weight, tmp_path_factory.mktemp("layer"))
    assert ("nested_offset" in quant_state(tensors), quant_state(tensors)["blocksize"]) == (nested, blocksize)
    assert torch.equal(decoded_by_bitsandbytes(tensors).reshape(shape), weight.dequantize())


def nf4(rows, columns=96, **options):
    return pw.quantize(torch.randn(rows, columns), "nf4", **options)


@pytest.mark.parametrize(
    ("make", "blocksize", "nested"),
    [
        (lambda: nf4(400)[:200], 64, True),
        (lambda: nf4(400)[2:], 64, False),
        (lambda: nf4(400)[1:], 32, False),
        (lambda: nf4(40, 128)[torch.randperm(40)], 64, True),
        (lambda: torch.cat([nf4(20), nf4(12)]), 64, False),
        (lambda: torch.cat([nf4(20, 128, blocksize=128), nf4(12, 128, nested=False)]), 64, False),
        (lambda: torch.stack([nf4(20), nf4(20)]), 64, False),
        (lambda: torch.stack([nf4(20), nf4(20)])[1], 64, True),
        (lambda: torch.stack([nf4(20), nf4(20, nested=False)]), 64, False),
    ],
)
def test_rearranged_weights_keep_their_values(make, blocksize, nested, tmp_path):
    weight = make()
    tensors = saved(weight, tmp_path)
    assert ("nested_offset" in quant_state(tensors), quant_state(tensors)["blocksize"]) == (nested, blocksize)
    assert torch.equal(decoded_by_bitsandbytes(tensors), weight.dequantize())


def test_two_code_tables_cannot_share_a_stored_weight(tmp_path):
    with pytest.raises(pw.PackweightError, match=r"layer\.weight.*fp4.*nf4"):
        saved(torch.cat([nf4(4), pw.quantize(torch.randn(4, 96), "fp4")]), tmp_path)


def test_a_nested_weight_holds_little_over_four_bits():
    weight = nf4(256, 2048)
    assert 8 * weight.nbytes / weight.numel() < 4.18


def test_zeros_and_subnormals_stay_finite():
    weight = torch.zeros(2, 64)
    weight[1] = 1e-42
    assert pw.quantize(weight, "nf4").dequantize().abs().max() < 1e-30


@pytest.mark.parametrize("options", [{"blocksize": 48}, {"blocksize": 8192}, {"blocksize": "64"}, {"nested": "no"}])
def test_bad_options_are_refused(options):
    with pytest.raises(pw.PackweightError, match=next(iter(options))):
        nf4(4, **options)


def test_nibble_order_is_that_of_the_planar_form():
    codes = torch.randint(16, (3, 1 << 18), dtype=torch.uint8)
    stored = codes[:, ::2] << 4 | codes[:, 1::2]
    assert torch.equal(nibbles.to_planar(stored), planar.pack_codes(codes, 4))
    assert torch.equal(nibbles.from_planar(nibbles.to_planar(stored)), stored)
