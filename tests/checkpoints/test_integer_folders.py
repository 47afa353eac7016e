"""Single layers of GPTQ, AWQ, compressed-tensors, FP8, ModelOpt and LLM.int8(): their exact values, and refusals."""

import json
import shutil

import pytest
import torch
from integer_folders import bit_strings, modelopt_folder, taken_apart, write_folder
from support import DATA, FAST_TOLERANCE, relative_error

import packweight as pw

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
LAYER = "model.layers.0.mlp.down_proj"


def check(folder, fields, settings, expected, format):
    write_folder(folder, {f"a.{field}": tensor for field, tensor in fields.items()}, settings)
    state = pw.load(folder)
    assert state.keys() == {"a.weight"} and state["a.weight"].format == format
    assert pw.read_metadata(folder)["tensors"]["a.weight"]["format"] == format
    weight = state["a.weight"].float()
    assert torch.equal(weight.dequantize(), expected)
    for tokens in (1, 9) if expected.dim() == 2 else ():
        x = torch.randn(tokens, expected.shape[1])
        assert relative_error(x @ weight.tiled().T, x @ expected.T) < FAST_TOLERANCE
    return weight


def random_groups(bits, shape, size, dtype=torch.float16, shuffled=False, lowest_zero=0):
    """Codes, zero points, scales, each input's group, and the weight."""
    groups = torch.arange(shape[1]) // (size if size > 0 else shape[1])
    groups = groups[torch.randperm(shape[1])] if shuffled else groups
    codes, grid = torch.randint(2**bits, shape), (shape[0], int(groups.max()) + 1)
    zeros, scales = torch.randint(lowest_zero, 2**bits, grid), torch.randn(grid).to(dtype)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("writer", ["gptq_v2", "GPTQModel", "AutoGPTQ"])
@pytest.mark.parametrize(("size", "shuffled"), [(-1, False), (16, False), (96, True), (128, True)])
def test_gptq(tmp_path, bits, writer, size, shuffled):
    codes, zeros, scales, groups, expected = random_groups(bits, (32, 224), size, shuffled=shuffled)
    settings, words = {"quant_method": "gptq", "bits": bits, "group_size": size}, bit_strings(zeros.T, bits)
    if writer == "gptq_v2":
        settings["checkpoint_format"] = writer
    elif writer == "GPTQModel" and bits != 3:
        words -= bit_strings(torch.ones_like(zeros.T), bits)
        settings["meta"] = {"quantizer": ["optimum:2.0", "gptqmodel:7.7.0"]}
    else:
        words = bit_strings((zeros.T - 1) % 2**bits, bits)
    fields = {"qweight": bit_strings(codes, bits).T, "qzeros": words, "scales": scales.T}
    weight = check(tmp_path, fields | ({"g_idx": groups} if shuffled else {}), settings, expected, "gptq")
    assert 8 * weight.nbytes / weight.numel() < bits + 2.6


def test_gptq_with_other_settings_for_a_layer_in_a_file_of_its_own(tmp_path):
    codes, zeros, scales, _, expected = random_groups(8, (32, 192), 64, lowest_zero=1)
    dynamic = {"-:.*head": {}, r"+:.*a": {"bits": 8, "group_size": 64}}
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128, "dynamic": dynamic}))
    fields = {"qweight": bit_strings(codes, 8).T, "qzeros": bit_strings(zeros.T - 1, 8), "scales": scales.T}
    check(tmp_path, fields, None, expected, "gptq")


@pytest.mark.parametrize("size", [-1, 32, 128])
def test_awq(tmp_path, size):
    codes, zeros, scales, _, expected = random_groups(4, (40, 160), size)
    order = (8 * torch.arange(5)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    fields = {"qweight": bit_strings(codes[order].T, 4), "qzeros": bit_strings(zeros[order].T, 4), "scales": scales.T}
    (tmp_path / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": size, "version": "GEMM"}))
    check(tmp_path, fields, None, expected, "awq")


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("size", "dtype", "padded"), [(16, torch.float32, False), (64, torch.bfloat16, True)])
def test_packed_integers(tmp_path, bits, size, dtype, padded):
    codes, zeros, scales, groups, expected = random_groups(bits, (37, 202), size, dtype, shuffled=True)
    in_word = 32 // bits if padded else None
    fields = {"weight_packed": bit_strings(codes, bits, in_word), "weight_shape": torch.tensor(codes.shape)}
    fields |= {"weight_scale": scales, "weight_zero_point": bit_strings(zeros.T, bits, in_word).T}
    settings = compressed("pack-quantized", num_bits=bits, group_size=size, symmetric=False, actorder="group")
    check(tmp_path, fields | {"weight_g_idx": groups}, settings, expected, f"w{bits}a16")


@pytest.mark.parametrize(
    ("bits", "strategy", "grid"), [(8, "tensor", (1,)), (8, "channel", (37, 1)), (4, "group", (37, 2))]
)
def test_integers_in_bytes(tmp_path, bits, strategy, grid):
    codes, zeros = (torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape) for shape in ((37, 50), grid))
    scales, groups = torch.rand(grid), torch.arange(50) // 32 * (strategy == "group")
    fields = {"weight": codes.char(), "weight_scale": scales, "weight_zero_point": zeros.char()}
    settings = compressed("int-quantized", num_bits=bits, strategy=strategy, group_size=32, symmetric=False)
    expected = (codes - zeros[..., groups]) * scales[..., groups]
    check(tmp_path, fields | {"input_scale": torch.ones(1)}, settings, expected, f"w{bits}a16")


@pytest.mark.parametrize("shape", [(150, 200), (2, 70, 290)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_float8_with_partial_blocks(tmp_path, shape, dtype, method):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    grid = (*shape[:-2], -(-shape[-2] // 64), -(-shape[-1] // 128))
    stored = torch.randint(120, 124, grid).byte() if dtype == torch.uint8 else torch.rand(grid).to(dtype)
    scales = 2 ** (stored.float() - 127) if dtype == torch.uint8 else stored.float()
    expected = codes.float() * scales[..., torch.arange(shape[-2]) // 64, :][..., torch.arange(shape[-1]) // 128]
    if method == "fp8":
        field, settings = "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": [64, 128]}
    else:
        field = "weight_scale"
        settings = compressed("float-quantized", type="float", strategy="block", block_structure=[64, 128])
    check(tmp_path, {"weight": codes, field: stored}, settings, expected, "fp8")


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "modelopt"])
def test_float4(tmp_path, kind, stack):
    codes, size = torch.randint(16, (*stack, 19, 160)), 32 if kind == "mxfp4" else 16
    data, bytes_ = (
        (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        torch.randint(127, (*stack, 19, 160 // size)).byte(),
    )
    scales, overall = bytes_.view(E4M3).float().repeat_interleave(size, dim=-1), 1 + torch.rand(stack or 1)
    settings = compressed(f"{kind}-pack-quantized", type="float", num_bits=4, group_size=size)
    if kind == "mxfp4":
        fields = {"weight_packed": data, "weight_scale": bytes_ // 16 + 120}
        expected = E2M1[codes] * 2 ** (fields["weight_scale"].float() - 127).repeat_interleave(size, dim=-1)
    elif kind == "nvfp4":
        fields = {"weight_packed": data, "weight_scale": bytes_.view(E4M3), "weight_global_scale": overall}
        expected = E2M1[codes] * (scales / overall.view(*stack, 1, 1))
    else:
        fields = {"weight": data, "weight_scale": bytes_.view(E4M3), "weight_scale_2": overall.view(stack)}
        settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        expected = E2M1[codes] * scales * overall.view(*stack, 1, 1)
    check(tmp_path, fields, settings, expected, "mxfp4" if kind == "mxfp4" else "nvfp4")


def test_llm_int8_as_bitsandbytes_stores_and_decodes_it(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(70, 24, bias=False, has_fp16_weights=False)
    layer.weight = bnb.nn.Int8Params(torch.randn(24, 70).half(), requires_grad=False, has_fp16_weights=False)
    stored = layer.to("cpu").state_dict(prefix="a.")
    write_folder(tmp_path, stored, {"quant_method": "bitsandbytes", "load_in_8bit": True})
    (weight,) = pw.load(tmp_path).values()
    expected = bnb.functional.int8_vectorwise_dequant(stored["a.weight"], stored["a.SCB"])
    assert weight.format == "llm_int8"
    torch.testing.assert_close(weight.dequantize(), expected, rtol=3e-7, atol=0)
    for changes, message in [
        ({"a.weight_format": torch.tensor(3).byte()}, "col_ampere"),
        ({"a.SCB": None}, "no whole"),
    ]:
        tensors = {key: tensor for key, tensor in (stored | changes).items() if tensor is not None}
        with pytest.raises(pw.PackweightError, match=message):
            pw.load(write_folder(tmp_path, tensors, {"quant_method": "bitsandbytes", "load_in_8bit": True}))


GPTQ, AWQ, PACKED = "qwen2_gptq4_asym_actorder", "qwen2_awq4", "llama_ct_w4a16_asym_actorder"
MIXED, BLOCKS = "llama_ct_nvfp4_fp8_mixed", "llama_fp8_block"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (GPTQ, {"checkpoint_format": "marlin", "format": "marlin"}, "marlin"),
        (GPTQ, {"is_marlin_format": True}, "Marlin"),
        (GPTQ, {"format": "bitblas"}, "bitblas"),
        (GPTQ, {"format": "gptq_v2"}, "disagree"),
        (GPTQ, {"pack_dtype": "int16"}, "int16"),
        (GPTQ, {"rotation": "hadamard"}, "rotation"),
        (GPTQ, {"bits": 5}, "bits=5"),
        (GPTQ, {"bits": 8}, "config's bits"),
        (GPTQ, {"group_size": 32}, "scales should have shape"),
        (GPTQ, {"quant_method": None}, "GPTQ or AWQ"),
        (GPTQ, {"quant_method": "auto-round"}, "auto-round"),
        ("llama_gptq8_sym_channel", {"format": "gptq_v2", "checkpoint_format": None}, "should be gptq$"),
        (AWQ, {"version": "GEMV"}, "GEMV"),
        (AWQ, {"version": "marlin"}, "marlin"),
        (AWQ, {"zero_point": False}, "zero_point"),
        (AWQ, {"backend": "llm-awq"}, "llm-awq"),
        (PACKED, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotation"),
        (PACKED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity.*sparse-24-bitmask"),
        (PACKED, compressed("marlin-24", num_bits=4), "marlin-24"),
        (PACKED, compressed("dense", num_bits=4), "dense"),
        (MIXED, compressed("pack-quantized", num_bits=4), "does not list"),
        (BLOCKS, {"weight_block_size": None}, "scales should have shape"),
        (BLOCKS, {"weight_block_size": [128, 144]}, "groups of 144"),
        (BLOCKS, {"fmt": "e5m2"}, "e5m2"),
        (BLOCKS, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, name, changes, message):
    tensors, settings, _ = taken_apart(name)
    with pytest.raises(pw.PackweightError, match=message):
        pw.load(write_folder(tmp_path, tensors, settings | changes))


@pytest.mark.parametrize("in_config", [{"format": None, "checkpoint_format": None}, {"quant_method": None}])
def test_what_the_config_leaves_open_comes_from_the_tools_own_file(tmp_path, in_config):
    tensors, settings, _ = taken_apart("llama_gptq3_asym_v2")
    expected = pw.load(write_folder(tmp_path, tensors, settings))[f"{LAYER}.weight"].dequantize()
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    state = pw.load(write_folder(tmp_path, tensors, settings | in_config))
    assert torch.equal(state[f"{LAYER}.weight"].dequantize(), expected)


@pytest.mark.parametrize("name", ["quantize_config.json", "quant_config.json", "hf_quant_config.json"])
def test_a_tools_own_file_leaves_with_its_weights(tmp_path, name):
    write_folder(tmp_path, *taken_apart(GPTQ)[:2])
    (tmp_path / name).write_text("{}")
    pw.save({"a.weight": torch.ones(2, 2)}, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", "model.safetensors"}


def test_mlx_is_refused_by_name(tmp_path):
    tensors = {"a.weight": torch.zeros(4, 8, dtype=torch.uint32), "a.scales": torch.ones(4, 1)}
    with pytest.raises(pw.PackweightError, match="quantized with MLX"):
        pw.load(write_folder(tmp_path, tensors | {"a.biases": torch.ones(4, 1)}, {"bits": 4, "group_size": 64}))


def first_set_to(value):
    def change(tensor):
        tensor = tensor.view(torch.uint8) if (dtype := tensor.dtype) == E4M3 else tensor
        return tensor.flatten().index_fill(0, torch.tensor(0), value).view(tensor.shape).view(dtype)

    return change


@pytest.mark.parametrize(
    ("name", "field", "change", "message"),
    [
        (GPTQ, "g_idx", first_set_to(3), "g_idx does not deal"),
        (GPTQ, "g_idx", first_set_to(-1), "g_idx does not deal"),
        (GPTQ, "g_idx", torch.zeros_like, "g_idx does not deal"),
        (GPTQ, "g_idx", lambda each: each[1:], "g_idx should have shape"),
        (GPTQ, "g_idx", None, "g_idx is missing"),
        (GPTQ, "qweight", None, "no whole GPTQ layer"),
        (GPTQ, "qzeros", lambda each: each[1:], "qzeros should have shape"),
        (GPTQ, "scales", first_set_to(torch.nan), "NaN"),
        (AWQ, "scales", first_set_to(torch.inf), "infinity"),
        (AWQ, "qweight", torch.Tensor.float, "should be i32"),
        (PACKED, "weight_g_idx", first_set_to(99), "g_idx does not deal"),
        (PACKED, "weight_g_idx", None, "weight_g_idx is missing"),
        (PACKED, "weight_zero_point", None, "weight_zero_point is missing"),
        (PACKED, "weight_shape", lambda each: each + 8, "no packing"),
        (PACKED, "weight_scale", lambda each: each[:, :1], "scales should have shape"),
        (PACKED, "weight_packed", None, "no whole compressed-tensors layer"),
        (MIXED, "weight_global_scale", torch.zeros_like, "zero"),
        (MIXED, "weight_global_scale", None, "weight_global_scale is missing"),
        (MIXED, "weight_scale", first_set_to(0x7F), "NaN"),
        ("llama_ct_mxfp4", "weight_scale", first_set_to(255), "NaN"),
        (BLOCKS, "weight", first_set_to(0xFF), "NaN"),
        (BLOCKS, "weight", torch.Tensor.bfloat16, "no whole FP8 layer"),
        (BLOCKS, "weight_scale_inv", None, "weight_scale is missing"),
    ],
)
def test_damage_is_named(tmp_path, name, field, change, message):
    tensors, settings, _ = taken_apart(name)
    tensor = tensors.pop(f"{LAYER}.{field}")
    tensors |= {f"{LAYER}.{field}": change(tensor)} if change else {}
    with pytest.raises(pw.PackweightError, match=f"{LAYER}.*{message}"):
        pw.load(write_folder(tmp_path, tensors, settings))


def test_scales_for_inputs_are_refused(tmp_path):
    tensors, settings, _ = taken_apart(AWQ)
    with pytest.raises(pw.PackweightError, match=r"act\.scales"):
        pw.load(write_folder(tmp_path, tensors | {"model.layers.0.mlp.act.scales": torch.ones(320)}, settings))
    (folder := tmp_path / "modelopt").mkdir()
    modelopt_folder(folder, in_config=False)
    with pytest.raises(pw.PackweightError, match="pre_quant_scale"):
        pw.load(write_folder(folder, {f"{LAYER}.pre_quant_scale": torch.ones(224)}, None))


def test_two_files_that_disagree_on_the_zeros_are_refused(tmp_path):
    folder = shutil.copytree(DATA / "integer/models/llama_gptq3_asym_v2", tmp_path / "model")
    (folder / "quantize_config.json").write_text('{"bits": 3, "checkpoint_format": "gptq"}')
    with pytest.raises(pw.PackweightError, match="disagree on checkpoint_format"):
        pw.load(folder)
