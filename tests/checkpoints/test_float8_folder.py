import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from support import relative_error

import packweight as pw

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize(
    ("field", "dtype", "shape", "scale_shape", "format"),
    [
        ("scale_weight", E4M3, (24, 50), (), "f8_e4m3"),
        ("weight_scale", E4M3, (24, 64), (24, 1), "f8_e4m3"),
        ("weight_scale_inv", E4M3, (24, 24), (24,), "f8_e4m3"),
        ("weight_scale", E4M3, (3, 24, 64), (3,), "f8_e4m3"),
        ("scale_weight", E5M2, (24, 64), (1,), "f32"),
        ("scale_weight", E4M3, (4, 4, 3, 3), (), "f32"),
    ],
)
def test_scales_are_applied(tmp_path, field, dtype, shape, scale_shape, format):
    codes, scale, file = (50 * torch.randn(shape)).to(dtype), torch.rand(scale_shape) / 100, tmp_path / "a.safetensors"
    others = {"scaled_fp8": torch.zeros(2).to(dtype), "a.scale_input": torch.ones(()), "norm.scale": torch.ones(4)}
    save_file({"a.weight": codes, f"a.{field}": scale, **others}, file)
    state = pw.load(file)
    assert state.keys() == {"a.weight", "norm.scale"}
    assert pw.read_metadata(file)["tensors"]["a.weight"]["format"] == format
    expected = codes.float() * scale.reshape(-1, *[1] * (len(shape) - 1))
    assert relative_error(state["a.weight"].dequantize(), expected) < 1e-6
    if len(shape) == 2:
        layer, x = pw.load_into(torch.nn.Linear(*shape[::-1], bias=False), file, prefix="a"), torch.randn(3, shape[1])
        assert relative_error(layer(x), F.linear(x, expected)) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "fields", "message"),
    [
        (E4M3, {"weight_scale_inv": (2, 2)}, "blocks"),
        (E4M3, {"weight_scale": (1, 256)}, "blocks"),
        (E4M3, {"weight_scale": (), "pre_quant_scale": (256,)}, "pre_quant_scale"),
        (torch.uint8, {"weight_scale": (256, 32), "weight_scale_2": ()}, "u8"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(tmp_path, dtype, fields, message):
    tensors = {f"a.{field}": torch.ones(shape) for field, shape in fields.items()}
    save_file(tensors | {"a.weight": torch.ones(256, 256).to(dtype)}, tmp_path / "model.safetensors")
    with pytest.raises(pw.PackweightError, match=rf"a\.weight.*{message}"):
        pw.load(tmp_path)
