"""Whole GPTQ, AWQ, compressed-tensors, FP8, ModelOpt and LLM.int8() models: running, training and saving."""

import json

import pytest
import torch
from folders import stored_tensors
from integer_folders import GOLDEN, MODELS, bit_strings, modelopt_folder, taken_apart, write_folder
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import relative_error
from tiny_models import IDS, dense_twin, logits, packed_formats, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

each_golden = pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)


def golden_error(model, folder):
    expected = load_file(folder.with_suffix(".expected.safetensors"))
    with torch.no_grad():
        return relative_error(model(expected["input_ids"]).logits, expected["expected_logits"])


def quantized(model):
    return {name: format for name, format in packed_formats(model).items() if format not in ("f16", "bf16", "f32")}


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_weights(model, other):
    assert quantized(model) == quantized(other)
    for name in quantized(model):
        assert torch.equal(*(each.get_parameter(name).dequantize(torch.float32) for each in (model, other))), name


@each_golden
def test_golden_logits_on_the_engine_and_in_16_bits(folder, steps):
    model = pw.from_pretrained(folder, dtype=torch.float32)
    assert len(quantized(model)) == (6 if "moe" in folder.name else 7) * model.config.num_hidden_layers
    with pw.precision("exact"):
        assert golden_error(model, folder) < 1e-4
        assert golden_error(pw.from_pretrained(folder, dtype=torch.bfloat16), folder) < 4e-2
    assert pw.execution_path(model).startswith("fused")
    steps.clear()
    assert golden_error(model, folder) < 2e-2
    ids, expected = load_file(folder.with_suffix(".expected.safetensors"))["input_ids"][:1], dense_twin(model)
    with torch.no_grad():
        last = model(ids[:, -1:], past_key_values=model(ids[:, :-1], use_cache=True).past_key_values).logits
        assert relative_error(last[:, -1], expected(ids).logits[:, -1]) < 2e-2
    assert len(steps) == 3


@each_golden
@pytest.mark.usefixtures("exact")
def test_a_lora_gets_the_dense_gradients_and_merges(folder):
    model, ids = pw.from_pretrained(folder, dtype=torch.float32), IDS % 16
    gradients = []
    for each in (dense_twin(model), model):
        torch.manual_seed(0)
        adapted = get_peft_model(each, LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False))
        adapted(input_ids=ids, labels=ids).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad]))
    assert relative_error(*gradients) < 1e-4
    with torch.no_grad():
        before = adapted(ids).logits
        assert relative_error(adapted.merge_and_unload()(ids).logits, before) < 2e-2


@each_golden
def test_saving_keeps_every_value(folder, tmp_path):
    model = pw.from_pretrained(folder)
    is_written = folder.name in ("qwen2_ct_w8a8_int", "qwen3_moe_ct_w4a16")
    model.save_pretrained(tmp_path / "a")
    assert settings(tmp_path / "a")["quant_method"] == ("compressed-tensors" if is_written else "packweight")
    assert_same_weights(model, pw.from_pretrained(tmp_path / "a"))
    if is_written:
        pw.save(model, tmp_path / "b")
    elif "mxfp4" in folder.name:
        with pytest.raises(pw.PackweightError, match="save_pretrained"):
            pw.save(model, tmp_path / "b")
        return
    else:
        with pytest.warns(UserWarning, match="only packweight reads"):
            pw.save(model, tmp_path / "b")
    assert_same_weights(model, pw.from_pretrained(tmp_path / "b"))
    with pytest.raises(pw.PackweightError, match=r"not a GGUF type|inside a packed row or block"):
        pw.save(dict(model.state_dict()), tmp_path / "c.gguf")


@each_golden
def test_a_write_keeps_the_layout(folder):
    state = pw.load(folder)
    weight = next(each for name, each in state.items() if "down_proj" in name).float()
    layout, target = weight.parts[0].layout, torch.randn(weight.shape)
    if weight.format == "nvfp4":
        with pytest.raises(pw.PackweightError, match="only reads"):
            weight.copy_(target)
    else:
        assert weight.copy_(target).parts[0].layout == layout
        assert relative_error(weight.dequantize(), target) < (0.25 if "gptq3" in folder.name else 0.13)


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("in_config", [False, True])
def test_modelopt(tmp_path, in_config):
    (folder := tmp_path / "model").mkdir()
    model = pw.from_pretrained(modelopt_folder(folder, in_config), dtype=torch.float32)
    assert set(quantized(model).values()) == {"nvfp4", "fp8"}
    assert golden_error(model, folder) < 1e-4


@pytest.mark.usefixtures("exact")
def test_gptq_biases_of_zeros_are_left_out(tmp_path):
    name, key = "llama_gptq3_asym_v2", "model.layers.0.mlp.down_proj.bias"
    tensors, *configs = taken_apart(name)
    model = pw.from_pretrained(write_folder(tmp_path, tensors | {key: torch.zeros(128)}, *configs), dtype=torch.float32)
    assert golden_error(model, MODELS / name) < 1e-4
    assert golden_error(pw.load_into(dense_twin(model), tmp_path), MODELS / name) < 1e-4
    (other := tmp_path / "other").mkdir()
    with pytest.raises(pw.PackweightError, match="would change the output"):
        pw.from_pretrained(write_folder(other, tensors | {key: torch.ones(128)}, *configs))


def as_gptq(weight, bits, size, ordered, symmetric):
    """Random fields for a layer of this shape, and its weight."""
    (outputs, columns), count = weight.shape, weight.shape[1] // size
    groups = (torch.randperm(columns) if ordered else torch.arange(columns)) // size
    codes, scales = torch.randint(2**bits, weight.shape), (torch.rand(outputs, count) / 2 ** (bits + 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scales.shape)
    fields = {"qweight": bit_strings(codes, bits).T, "qzeros": bit_strings(zeros.T, bits), "scales": scales.T}
    return fields | {"g_idx": groups.int()}, (codes - zeros[:, groups]) * scales.float()[:, groups]


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_gptq_experts_that_differ_and_conv1d(tmp_path, family):
    tiny_model(family, **({"intermediate_size": 64} if family == "mixtral" else {})).save_pretrained(tmp_path / "dense")
    tensors, config = stored_tensors(tmp_path / "dense"), json.loads((tmp_path / "dense/config.json").read_text())
    kinds, packed = [(4, 32, True, False), (4, 32, False, True), (8, 64, True, True), (3, 32, False, False)], {}
    for index, key in enumerate(sorted(tensors)):
        if tensors[key].dim() == 2 and ("experts" in key or "attn" in key):
            turn = torch.t if family == "gpt2" else torch.clone
            fields, weight = as_gptq(turn(tensors[key]), *kinds[index % 4])
            packed |= {key.removesuffix("weight") + field: tensor for field, tensor in fields.items()}
            tensors[key] = turn(weight)
        else:
            packed[key] = tensors[key]
    dynamic = {"a": {"bits": 8, "group_size": 64}, "b": {"bits": 3}}
    gptq = {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32, "dynamic": dynamic}
    model = pw.from_pretrained(write_folder(tmp_path, packed, gptq, config), dtype=torch.float32)
    expected = logits(AutoModelForCausalLM.from_pretrained(write_folder(tmp_path / "dense", tensors, None, config)))
    assert len(quantized(model)) == (6 if family == "mixtral" else 2)
    with pw.precision("exact"):
        assert relative_error(logits(model), expected) < 1e-4
    assert relative_error(logits(model), expected) < 3e-2


def test_mxfp4_experts_as_transformers_decodes_them(tmp_path):
    (dense := tiny_model("gpt_oss")).save_pretrained(tmp_path)
    tensors, config = stored_tensors(tmp_path), json.loads((tmp_path / "config.json").read_text())
    for key in [key for key, tensor in tensors.items() if tensor.dim() == 3]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        dense.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    model = pw.from_pretrained(write_folder(tmp_path, tensors, {"quant_method": "mxfp4"}, config))
    assert list(quantized(model).values()) == ["mxfp4"] * 2 and pw.execution_path(model).startswith("fused")
    with pw.precision("exact"):
        assert relative_error(logits(model), logits(dense)) < 1e-4


def test_nvfp4_goes_into_a_gguf_file(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    weight = pw.load(MODELS / "llama_ct_nvfp4_fp8_mixed")[name]
    pw.save({name: weight}, tmp_path / "a.gguf")
    torch.testing.assert_close(pw.load(tmp_path / "a.gguf")[name].dequantize(), weight.dequantize(), rtol=3e-7, atol=0)


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("name", ["qwen2_gptq4_asym_actorder", "llama_ct_nvfp4_fp8_mixed", "qwen3_moe_ct_w4a16"])
def test_dequantizing_gives_a_plain_folder(name, tmp_path):
    quantize_checkpoint(MODELS / name, tmp_path / "dense", "f32")
    assert golden_error(AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), MODELS / name) < 1e-4


@pytest.mark.usefixtures("exact")
def test_llm_int8_as_transformers_saves_it(tmp_path):
    pytest.importorskip("bitsandbytes")
    (dense := tiny_model("llama")).save_pretrained(tmp_path / "dense")
    config = BitsAndBytesConfig(load_in_8bit=True)
    AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config).save_pretrained(tmp_path / "8")
    model = pw.from_pretrained(tmp_path / "8", dtype=torch.float32)
    assert list(quantized(model).values()) == ["llm_int8"] * 7
    assert relative_error(logits(model), logits(dense)) < 2e-2


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("llama", "w4a16", {}),
        ("qwen2", "w4a16", {"symmetric": False, "calibration": IDS}),
        ("llama", "w8a16", {"group_size": -1}),
        ("qwen2", "fp8", {}),
        ("qwen3_moe", "w4a16", {}),
        ("mixtral", "fp8", {}),
        ("qwen2_moe", "w4a16", {"skip": "experts"}),
    ],
)
def test_transformers_loads_what_we_write(tmp_path, family, format, options):
    pytest.importorskip("compressed_tensors")
    model = pw.quantize_model(tiny_model(family, tie_word_embeddings=family == "qwen2"), format, **options)
    pw.save(model, tmp_path)
    assert_same_weights(model, pw.from_pretrained(tmp_path))
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert relative_error(logits(theirs), logits(model)) < 1e-5
    for name in quantized(model):
        assert torch.equal(theirs.get_parameter(name), model.get_parameter(name).dequantize()), name


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize(
    ("family", "format"),
    [("gpt_oss", "w4a16"), ("granitemoe", "fp8"), ("granitemoe", "w4a16"), ("gpt2", "fp8"), ("olmoe", "w8a16")],
)
def test_what_transformers_cannot_run_packed_is_dense_unless_extended(tmp_path, family, format):
    pytest.importorskip("compressed_tensors")
    model = pw.quantize_model(tiny_model(family), format, **({"symmetric": False} if family == "olmoe" else {}))
    with pytest.warns(UserWarning, match="dense.*extended=True"):
        pw.save(model, tmp_path / "a")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "a")), logits(model)) < 1e-5
    pw.save(model, tmp_path / "b", extended=True)
    assert_same_weights(model, pw.from_pretrained(tmp_path / "b"))
