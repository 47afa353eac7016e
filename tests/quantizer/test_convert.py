import pytest
import torch
from gguf_files import as_dense
from safetensors.torch import load_file, save_file
from support import DATA, relative_error
from tiny_models import logits, tiny_model

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

MODELS, IMATRIX = DATA / "gguf/models", DATA / "gguf/imatrix"
WIDE = {"hidden_size": 512, "intermediate_size": 512}

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets no tokenizer|already quantized)")


def saved_model(folder, model_type="llama", **changes):
    model = tiny_model(model_type, **changes)
    model.save_pretrained(folder)
    return model


def formats_of(path):
    return {name: tensor["format"] for name, tensor in pw.read_metadata(path)["tensors"].items()}


@pytest.mark.parametrize(
    ("model_type", "format", "output", "options"),
    [
        ("llama", "q4_k_m", "x.gguf", {}),
        ("mixtral", "iq4_nl", "x.gguf", {}),
        ("gpt_oss", "mxfp4_moe", "x.gguf", {}),
        ("gpt2", "q8_0", "x.gguf", {}),
        ("stablelm", "q4_0", "x.gguf", {}),
        ("llama", "nf4", "x", {}),
        ("gpt2", "fp4", "x", {}),
        ("qwen3_moe", "nf4", "x", {}),
        ("llama", "int8", "x", {}),
        ("llama", "higgs4", "x", {}),
        ("llama", "exl2", "x", {"bits": 5.0, "calibration": "none"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(only packweight reads|another type)")
def test_streaming_gives_the_model_that_quantizing_in_memory_does(model_type, format, output, options, tmp_path):
    model = saved_model(tmp_path / "source", model_type, **WIDE if format in ("q4_k_m", "higgs4") else {})
    quantize_checkpoint(tmp_path / "source", tmp_path / output, format, **options)
    with pw.precision("exact"):
        expected = logits(pw.quantize_model(model, format, **options))
        tolerance = 5e-3 if format == "exl2" else 1e-5  # its dense tensors are stored in float16
        assert relative_error(logits(pw.from_pretrained(tmp_path / output)), expected) < tolerance


@pytest.mark.parametrize("output", ["folder", "x.gguf"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_dequantizing_keeps_llama_cpps_logits(name, output, tmp_path):
    quantize_checkpoint(MODELS / f"{name}.gguf", tmp_path / output, "f32")
    assert set(formats_of(tmp_path / output).values()) == {"f32"}
    expected = load_file(MODELS / f"{name}.expected.safetensors")
    with torch.no_grad(), pw.precision("exact"):
        found = pw.from_pretrained(tmp_path / output)(expected["input_ids"]).logits[:, -8:]
    assert relative_error(found, expected["logits_dequantized"]) < 2e-3


def test_a_quantized_source_warns_of_the_second_loss(tmp_path):
    saved_model(tmp_path / "source")
    quantize_checkpoint(tmp_path / "source", tmp_path / "nf4", "nf4")
    with pytest.warns(UserWarning, match="already quantized .nf4."):
        quantize_checkpoint(tmp_path / "nf4", tmp_path / "x.gguf", "q8_0")
    with pw.precision("exact"):
        first, second = (logits(pw.from_pretrained(tmp_path / name)) for name in ("nf4", "x.gguf"))
    assert relative_error(second, first) < 0.02


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_an_importance_matrix_reaches_each_expert(suffix, tmp_path):
    quantize_checkpoint(
        MODELS / "mixtral.gguf", tmp_path / "x.gguf", "q4_1", imatrix=IMATRIX / f"mixtral.imatrix.{suffix}"
    )
    name = "blk.1.ffn_down_exps.weight"
    weight, found = (as_dense(pw.load(path)[name]) for path in (MODELS / "mixtral.gguf", tmp_path / "x.gguf"))
    importance = load_file(IMATRIX / "mixtral.imatrix.expected.safetensors")[name]
    assert relative_error(found, as_dense(pw.quantize(weight, "q4_1", importance=importance))) < 1e-3


def test_diffusion_models_follow_comfyuis_conventions(tmp_path):
    shapes = {
        "label_emb.0.0.weight": (64, 256),
        "input_blocks.1.0.conv.weight": (32, 32, 3, 3),
        "input_blocks.1.0.conv.bias": (32,),
        "input_blocks.1.1.to_q.weight": (8, 256),
        "input_blocks.1.1.small.weight": (4, 256),
    }
    state = {f"model.diffusion_model.{name}": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    save_file(state | {"first_stage_model.weight": torch.ones(2)}, tmp_path / "sdxl.safetensors")
    with pytest.warns(UserWarning, match="left out"):
        quantize_checkpoint(tmp_path / "sdxl.safetensors", tmp_path / "x.gguf", "q6_k")
    assert formats_of(tmp_path / "x.gguf") == dict(zip(shapes, ["bf16", "q6_k", "f32", "q6_k", "f32"], strict=True))
    keys = pw.read_metadata(tmp_path / "x.gguf")["metadata"]
    assert keys["general.architecture"] == "sdxl"
    assert keys["comfy.gguf.orig_shape.input_blocks.1.0.conv.weight"] == [32, 32, 3, 3]
    for name, weight in pw.load(tmp_path / "x.gguf").items():
        assert relative_error(as_dense(weight), state[f"model.diffusion_model.{name}"]) < 0.03


def test_a_comfyui_file_can_be_quantized_again(tmp_path):
    quantize_checkpoint(DATA / "gguf/files/comfy_sdxl.gguf", tmp_path / "x.gguf", "q8_0")
    assert "q8_0" in formats_of(tmp_path / "x.gguf").values()
    state = pw.load(tmp_path / "x.gguf")
    for name, expected in load_file(DATA / "gguf/files/comfy_sdxl.expected.safetensors").items():
        assert relative_error(as_dense(state[name]), expected) < 0.01


def test_a_source_without_matrices_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="nothing in .* was quantized"):
        quantize_checkpoint(DATA / "gguf/files/comfy_wan.gguf", tmp_path / "x.gguf", "q8_0")


@pytest.mark.parametrize(("format", "output"), [("q8_0", "x.gguf"), ("nf4", "x")])
def test_a_diffusers_model_loads_again(format, output, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
    inputs = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.FluxTransformer2DModel(**sizes, **inputs)
    model.save_pretrained(tmp_path / "source")
    expected = model.transformer_blocks[0].attn.to_q.weight.detach().clone()
    quantize_checkpoint(tmp_path / "source", tmp_path / output, format)
    pw.load_into(model, tmp_path / output)
    weight = model.transformer_blocks[0].attn.to_q.weight
    assert weight.format == format
    assert relative_error(as_dense(weight), expected) < 0.1
    keys = pw.read_metadata(tmp_path / output)["metadata"]
    assert keys.get("general.architecture", keys.get("_class_name")) in ("flux", "FluxTransformer2DModel")


@pytest.mark.parametrize(("format", "output"), [("q8_0", "x.gguf"), ("nf4", "x")])
@pytest.mark.parametrize("fault", ["nan", "missing"])
def test_a_faulty_tensor_is_named_and_nothing_is_written(fault, format, output, tmp_path):
    saved_model(tmp_path / "source")
    state, name = load_file(tmp_path / "source/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    weight = state.pop(name)
    changed = {name: weight.index_fill(0, torch.tensor([3]), torch.nan)} if fault == "nan" else {}
    save_file({key: tensor.clone() for key, tensor in (state | changed).items()}, tmp_path / "source/model.safetensors")
    with pytest.raises(pw.PackweightError, match=name):
        quantize_checkpoint(tmp_path / "source", tmp_path / output, format)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("nf4", {}, "not a GGUF type"),
        ("q4_0", {"bits": 4.0}, "takes no --bits"),
        ("bf16", {"imatrix": IMATRIX / "mixtral.imatrix.dat"}, "takes no --imatrix"),
        ("q4_0", {"imatrix": IMATRIX / "mixtral.imatrix.dat"}, "another model"),
        ("q4_0", {"imatrix": MODELS / "llama.gguf"}, "not an importance matrix"),
        ("iq1_s", {}, "only reads"),
    ],
)
def test_refusals(format, options, message, tmp_path):
    with pytest.raises(pw.PackweightError, match=message):
        quantize_checkpoint(MODELS / "llama.gguf", tmp_path / "x.gguf", format, **options)
    assert not list(tmp_path.iterdir())
