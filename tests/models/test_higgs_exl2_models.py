import json

import pytest
import torch
from folders import stored_tensors
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import DATA, relative_error
from tiny_models import IDS, logits, packed_formats, tiny_model
from transformers import AutoConfig, HiggsConfig
from transformers.integrations.higgs import HiggsLinear

import packweight as pw
from packweight.formats.higgs.encode import encode

pytestmark = pytest.mark.usefixtures("exact")

GOLDEN = sorted(folder.parent for format in ("higgs", "exl2") for folder in DATA.glob(f"{format}/models/*/config.json"))
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
each_golden = pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@each_golden
@pytest.mark.parametrize("narrow", [False, True])
def test_golden_logits(folder, narrow):
    dtype = (torch.bfloat16 if "bf16" in folder.name else torch.float16) if narrow else torch.float32
    expected = load_file(folder.with_suffix(".expected.safetensors"))
    model = pw.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        got = model(expected["input_ids"]).logits
    assert relative_error(got, expected["expected_logits"]) < TOLERANCES[dtype]


@each_golden
def test_loading_and_saving_gives_back_the_bytes(folder, tmp_path):
    pw.save(pw.from_pretrained(folder), tmp_path)
    before, after = stored_tensors(folder), stored_tensors(tmp_path)
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        original = tensor[0] if key.endswith(("q_norm.weight", "k_norm.weight")) else tensor
        assert torch.equal(after[key].view(torch.uint8), original.view(torch.uint8)), key
    assert settings(tmp_path).get("tune_metadata") == settings(folder).get("tune_metadata")


@each_golden
def test_a_lora_trains(folder):
    adapter = LoraConfig(r=4, target_modules=["q_proj", "o_proj"])
    model = get_peft_model(pw.from_pretrained(folder, dtype=torch.float32), adapter)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=2e-2)
    losses = []
    for _ in range(6):
        loss = model(input_ids=IDS % 64, labels=IDS % 64).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    assert any("q_proj" in name for name in packed_formats(model))


def higgs_weights(model):
    return {name: format for name, format in packed_formats(model).items() if format.startswith("higgs")}


def test_transformers_builds_the_layers_that_were_saved(tmp_path):
    pw.save(pw.quantize_model(tiny_model("llama", hidden_size=128, intermediate_size=384), "higgs4"), tmp_path)
    config, tensors = AutoConfig.from_pretrained(tmp_path), stored_tensors(tmp_path)
    quantization = HiggsConfig.from_dict(config.quantization_config)
    assert (config.dtype, quantization.modules_to_not_convert) == (torch.float16, ["lm_head"])
    assert len(quantization.tune_metadata) == 7
    for name, tuning in quantization.tune_metadata.items():
        sizes = {"group_size": quantization.group_size, "hadamard_size": quantization.hadamard_size}
        layer = HiggsLinear(tuning["K"], tuning["N"], quantization.bits, bias=False, dtype=config.dtype, **sizes)
        for field, tensor in layer.state_dict().items():
            assert (tensors[f"{name}.{field}"].shape, tensors[f"{name}.{field}"].dtype) == (tensor.shape, tensor.dtype)


def qwen2_in_higgs():
    """q, k and v have biases, gate and up have too few outputs, and down has too few inputs: FLUTE takes only o."""
    return pw.quantize_model(tiny_model("qwen2", hidden_size=128).half(), "higgs4")


def test_layers_that_flute_cannot_hold_are_named_and_kept_dense(tmp_path):
    model = qwen2_in_higgs()
    with pytest.warns(UserWarning, match="(?s)q_proj.*extended"):
        pw.save(model, tmp_path)
    dense = [name.removesuffix(".weight") for name in packed_formats(model) if "o_proj" not in name]
    assert sorted(settings(tmp_path)["modules_to_not_convert"]) == sorted([*dense, "lm_head"])
    assert "packweight" not in settings(tmp_path)
    again = pw.from_pretrained(tmp_path, dtype=torch.float16)
    assert higgs_weights(again) == {"model.layers.0.self_attn.o_proj.weight": "higgs4"}
    assert relative_error(logits(again), logits(model)) < TOLERANCES[torch.float16]


def mixed_widths():
    model = tiny_model("llama", hidden_size=128, intermediate_size=256).half()
    mlp = model.model.layers[0].mlp
    wide = pw.PackedTensor([encode(mlp.down_proj.weight.detach(), "higgs8")], dtype=torch.float16)
    mlp.down_proj.weight = torch.nn.Parameter(wide, requires_grad=False)
    mlp.up_proj.weight = torch.nn.Parameter(pw.quantize(mlp.up_proj.weight, "higgs2", p=1), requires_grad=False)
    return pw.quantize_model(model, "higgs4", skip=["down_proj", "up_proj"])


MODELS = {
    "biases": qwen2_in_higgs,
    "mix": mixed_widths,
    "experts": lambda: pw.quantize_model(tiny_model("qwen3_moe").half(), "higgs3"),
    "transposed experts": lambda: pw.quantize_model(tiny_model("gpt_oss").half(), "higgs4"),
    "conv1d": lambda: pw.quantize_model(tiny_model("gpt2").half(), "higgs4", p=1),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.filterwarnings("error:.*dense")
def test_the_extension_keeps_every_layer_packed(kind, tmp_path):
    model = MODELS[kind]()
    pw.save(model, tmp_path, extended=True)
    assert settings(tmp_path)["packweight"]["version"] == 1
    again = pw.from_pretrained(tmp_path, dtype=torch.float16)
    assert higgs_weights(again) == higgs_weights(model)
    for name in higgs_weights(model):
        assert torch.equal(again.get_parameter(name).dequantize(), model.get_parameter(name).dequantize())
    assert relative_error(logits(again), logits(model)) < TOLERANCES[torch.float16]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda extension: extension.update(version=2), "upgrade packweight"),
        (lambda extension: extension.update(layers=None), "does not give its sizes"),
        (lambda extension: extension["layers"]["a.weight"].update(shape=[1 << 40, 96]), "do not fit"),
        (lambda extension: extension["layers"]["a.weight"].update(bits=2), "should have shape"),
    ],
)
def test_an_extension_that_does_not_fit_is_refused(change, message, tmp_path):
    pw.save({"a.weight": pw.quantize(torch.randn(5, 96), "higgs4")}, tmp_path, extended=True)
    config = settings(tmp_path)
    change(config["packweight"])
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(pw.PackweightError, match=message):
        pw.load(tmp_path)


@pytest.mark.parametrize("model_type", ["qwen2", "phi3", "mixtral"])
def test_a_model_quantized_to_exl2_is_saved_in_its_layout(model_type, tmp_path):
    model = pw.quantize_model(tiny_model(model_type, vocab_size=100).half(), "exl2", bits=5)
    pw.save(model, tmp_path)
    tensors = load_file(tmp_path / "output.safetensors")
    assert tensors["lm_head.q_weight"].shape[1] == 128
    assert "model.layers.0.self_attn.k_proj.q_invperm" in tensors
    assert settings(tmp_path)["quant_method"] == "exl2"
    assert relative_error(logits(pw.from_pretrained(tmp_path, dtype=torch.float16)), logits(model)) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "sizes", "keys"),
    [
        ("phi3", {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 80}, 24),
        ("qwen2", {"hidden_size": 80, "num_key_value_heads": 1}, 40),
        ("gpt2", {"hidden_size": 80}, None),
        ("gpt_oss", {"hidden_size": 80, "intermediate_size": 48}, 64),
    ],
)
def test_each_piece_of_a_fused_projection_loses_its_own_padding(model_type, sizes, keys, tmp_path):
    model = pw.quantize_model(tiny_model(model_type, **sizes), "exl2", recipe=[(4, 0.4, 32), (2, 0.6, 16)])
    pw.save(model, tmp_path)
    assert relative_error(logits(pw.from_pretrained(tmp_path)), logits(model)) < TOLERANCES[torch.float16]
    if keys:
        assert len(pw.load(tmp_path)["model.layers.0.self_attn.k_proj.weight"]) == keys
