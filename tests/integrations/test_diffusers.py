"""diffusers' own loading and saving, with packed weights."""

import json

import pytest
import torch
from diffusers import DiffusionPipeline, FluxTransformer2DModel
from diffusers.quantizers import PipelineQuantizationConfig
from support import relative_error
from tiny_diffusion import NO_TEXT, flux_transformer, pipeline_of, run, wan_transformer
from tiny_models import packed_formats

import packweight as pw

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*dense copy")


@pytest.mark.parametrize("build", [flux_transformer, wan_transformer])
@pytest.mark.parametrize(("format", "options"), [("q4_0", {}), ("int8", {}), ("gguf", {"bits": 8.5})])
def test_a_model_is_quantized_while_it_loads_and_then_saved(build, format, options, tmp_path):
    dense = build().eval()
    dense.save_pretrained(tmp_path / "dense")
    config = pw.PackweightConfig(format, **options)
    model = type(dense).from_pretrained(tmp_path / "dense", quantization_config=config)
    assert (
        packed_formats(model) == packed_formats(pw.quantize_model(dense, format, calibration="none", **options)) != {}
    )
    expected = run(pipeline_of(dense))
    assert torch.equal(run(pipeline_of(model)), expected)
    model.save_pretrained(tmp_path / "packed", max_shard_size="10KB")
    for opened in (type(dense).from_pretrained(tmp_path / "packed"), pw.load_into(build().eval(), tmp_path / "packed")):
        assert packed_formats(opened) == packed_formats(dense)
        assert torch.equal(run(pipeline_of(opened)), expected)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_pipeline(by_name, tmp_path):
    pipeline_of(flux_transformer().eval()).save_pretrained(tmp_path / "dense")
    if by_name:
        config = PipelineQuantizationConfig("packweight", {"format": "q8_0"}, "transformer")
    else:
        config = PipelineQuantizationConfig(quant_mapping={"transformer": pw.PackweightConfig("q8_0")})
    missing = {**NO_TEXT, "text_encoder_2": None, "tokenizer_2": None}
    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "dense", quantization_config=config, **missing)
    pipeline.save_pretrained(tmp_path / "packed")
    opened = DiffusionPipeline.from_pretrained(tmp_path / "packed", torch_dtype=torch.bfloat16, **missing)
    assert packed_formats(opened.transformer) == packed_formats(pipeline.transformer) != {}
    assert {weight.dtype for weight in opened.transformer.parameters()} == {torch.bfloat16}
    assert relative_error(run(opened.to(torch.float32)), run(pipeline)) < 0.02


def test_nf4_is_saved_for_bitsandbytes(tmp_path):
    model = pw.quantize_model(flux_transformer().eval(), "nf4")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "bitsandbytes"
    opened = pw.load_into(FluxTransformer2DModel.from_config(model.config).eval(), tmp_path)
    assert torch.equal(run(pipeline_of(opened)), run(pipeline_of(model)))


def test_a_model_that_is_dense_again_is_saved_as_one(tmp_path):
    (dense := flux_transformer()).save_pretrained(tmp_path / "source")
    model = type(dense).from_pretrained(tmp_path / "source", quantization_config=pw.PackweightConfig("nf4"))
    model.save_pretrained(tmp_path / "packed")
    assert packed_formats(pw.load_into(dense, tmp_path / "packed")) == packed_formats(model)
    pw.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in (tmp_path / "dense/config.json").read_text()
