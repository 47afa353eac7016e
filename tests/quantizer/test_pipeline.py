"""The command and `quantize_model` with `save` are one pipeline."""

import pytest
import torch
import transformers
from gguf_files import contents
from gguf_settings import TINY, outputs, random_model
from safetensors.torch import save_file
from support import relative_error
from tiny_models import character_tokenizer, packed_formats, tiny_model

import packweight as pw
from packweight.architectures.table import ARCHITECTURES
from packweight.formats.registry import FORMATS
from packweight.quantizer.convert import quantize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}


def both_routes(model, format, folder, name="x.gguf"):
    model.save_pretrained(folder / "source")
    quantize_checkpoint(folder / "source", folder / "command" / name, format)
    packed = pw.quantize_model(pw.from_pretrained(folder / "source"), format)
    pw.save(packed, folder / "python" / name)
    return packed, folder / "command" / name, folder / "python" / name


def test_every_listed_architecture_has_a_tiny_model():
    assert {entry.model_type for entry in ARCHITECTURES} == TINY.keys()


@pytest.mark.parametrize("model_type", TINY)
def test_both_routes_write_the_same_file(model_type, tmp_path):
    packed, command, python = both_routes(random_model(model_type), "q4_0", tmp_path)
    assert contents(command)[1] == contents(python)[1]
    assert contents(command)[0].keys() == contents(python)[0].keys()
    assert relative_error(outputs(pw.from_pretrained(command)), outputs(packed)) < 1e-4


def test_qwen35_is_packed_in_the_files_order_where_blocks_span_heads(tmp_path):
    sizes = {"hidden_size": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    model = random_model("qwen3_5_text", **sizes)
    packed, command, python = both_routes(model, "q5_k_m", tmp_path)
    assert contents(command)[1] == contents(python)[1]
    name = "model.layers.0.linear_attn.out_proj.weight"
    assert packed.get_parameter(name).format == "q5_k"
    assert relative_error(packed.get_parameter(name).dequantize(), model.get_parameter(name)) < 0.05


@pytest.mark.parametrize("format", ["q4_0", "nf4"])
def test_quantizing_while_loading_gives_the_same_model(format, tmp_path):
    packed, *_ = both_routes(random_model("gemma4_text"), format, tmp_path, "x.gguf" if format == "q4_0" else "x")
    loaded = pw.from_pretrained(tmp_path / "source", format=format)
    assert packed_formats(loaded) == packed_formats(packed)
    assert torch.equal(outputs(loaded), outputs(packed))


@pytest.mark.parametrize(("format", "name"), [("q8_0", "x.gguf"), ("nf4", "x")])
@pytest.mark.parametrize("tied_head", [False, True])
def test_a_shared_embedding_is_stored_once(tied_head, format, name, tmp_path):
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**TINY["t5"] | {"d_kv": 16})).eval()
    if not tied_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    packed, *paths = both_routes(model, format, tmp_path, name)
    ids = torch.arange(8)[None]
    for path in paths:
        tables = [key for key, info in pw.read_metadata(path)["tensors"].items() if info["shape"] == (64, 32)]
        assert len(tables) == 2 - tied_head
        with pw.precision("exact"):
            got, expected = (each(ids, decoder_input_ids=ids).logits for each in (pw.from_pretrained(path), packed))
        assert relative_error(got, expected) < 1e-5


@pytest.mark.parametrize(("format", "expected"), [("nf4", None), ("exl2", None), ("q4_0", "q8_0")])
@pytest.mark.parametrize(("model_type", "head"), [("qwen3", "score"), ("roberta", "classifier.out_proj")])
def test_a_classifiers_head_is_an_output_head(model_type, head, format, expected):
    config = transformers.AutoConfig.for_model(model_type, **TEXT, num_key_value_heads=2, head_dim=32)
    model = pw.quantize_model(transformers.AutoModelForSequenceClassification.from_config(config), format)
    assert packed_formats(model).get(f"{head}.weight") == expected


def vision_language_config(kind):
    if kind == "gemma3":
        text = TEXT | {"num_key_value_heads": 1, "head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 6}
        return transformers.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4)
    towers = {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    }
    return transformers.LlavaConfig(**towers, image_token_index=95)


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_a_tower_that_no_mmproj_file_holds_leaves_a_text_file(kind, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_config(vision_language_config(kind)).eval()
    with pytest.warns(UserWarning, match="takes only text"):
        packed, command, python = both_routes(model, "q8_0", tmp_path)
    assert contents(command)[1] == contents(python)[1]
    assert all(name.startswith(("blk.", "token_embd.", "output")) for name in contents(command)[1])
    assert relative_error(outputs(pw.from_pretrained(command)), outputs(packed)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("llava", {"model_type": "granite", "logits_scaling": 4.0}),
        ("gemma3", {"final_logit_softcapping": 1.0}),
        ("vipllava", {"model_type": "granite", "logits_scaling": 4.0}),
    ],
)
def test_a_text_file_treats_the_logits_as_the_multimodal_class_does(kind, text, tmp_path):
    text = TEXT | {"num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 32} | text
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(VISION))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    pw.save(model, tmp_path / "x.gguf")
    assert relative_error(outputs(pw.from_pretrained(tmp_path / "x.gguf")), outputs(model)) < 1e-4


def test_a_gemma_2_whose_cap_is_ignored_is_refused(tmp_path):
    text = TEXT | {"model_type": "gemma2", "num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 32}
    config = transformers.LlavaConfig(text_config=text, vision_config=dict(VISION))
    with pytest.raises(pw.PackweightError, match="final_logit_softcapping"):
        pw.save(transformers.LlavaForConditionalGeneration(config), tmp_path / "x.gguf")


@pytest.mark.parametrize("name", ["second", "second.gguf"])
def test_a_head_that_only_the_config_ties_survives_conversion(name, tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    config.scale_decoder_outputs = False  # as in Flan-T5; a GGUF file holds the scale in a norm, which rounds it
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.lm_head.weight = torch.nn.Parameter(torch.randn(96, 32))
    pw.save(model, tmp_path / "first.gguf")
    again = pw.from_pretrained(quantize_checkpoint(tmp_path / "first.gguf", tmp_path / name, "f32"))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_comfyui_file_has_bare_parameters_in_float32(tmp_path):
    shapes = {"x_pad_token": (1, 2048), "context_refiner.0.attention.qkv.weight": (96, 32), "in.weight": (64, 64)}
    save_file({name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}, tmp_path / "x.safetensors")
    tensors = pw.read_metadata(quantize_checkpoint(tmp_path / "x.safetensors", tmp_path / "x.gguf", "q8_0"))["tensors"]
    assert [tensors[name]["format"] for name in shapes] == ["f32", "q8_0", "bf16"]


@pytest.mark.parametrize("format", [name for name, each in FORMATS.items() if each.writable])
def test_a_format_knows_its_size(format):
    shape = (3, 128, 2048)
    planned, real = FORMATS[format].nbytes(shape, {}), FORMATS[format].encode(torch.randn(shape[1:]).bfloat16()).nbytes
    assert planned == pytest.approx(3 * real, rel=0 if FORMATS[format].in_gguf else 0.02)


def test_a_disk_that_is_too_small_is_refused_before_any_work(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / "source")
    monkeypatch.setattr("shutil.disk_usage", lambda _: (10**6, 0, 1000))
    with pytest.raises(pw.PackweightError, match="has 1,000 free"):
        quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "q8_0", report=lambda *_: pytest.fail("began"))


@pytest.mark.parametrize("text", ["~/my texts/a b.txt", "\u4eca\u5929 abc" * 99, "abc\u3002" * 200])
def test_calibration_tells_a_path_from_a_text(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my texts").mkdir()
    (tmp_path / "my texts/a b.txt").write_text(content := "Some words. " * 99 if text[0] == "~" else text, "utf-8")
    model, options = tiny_model("llama"), {"tokenizer": character_tokenizer(), "calibration_tokens": 64}
    model.save_pretrained(tmp_path / "source")
    given, listed = (
        pw.quantize_model(pw.from_pretrained(tmp_path / "source"), "q4_0", calibration=each, **options)
        for each in (text, [content])
    )
    assert torch.equal(outputs(given), outputs(listed))
