"""Every causal, masked, sequence-to-sequence and vision-language type of transformers, in both directions."""

import contextlib
import random
import warnings

import pytest
import torch
from model_types import MODEL_TYPES, UnbuildableError, load_with_bitsandbytes, tiny_model_of
from support import relative_error

import packweight as pw
from packweight.models.experts import is_experts

# Each of these needs something that most do not: a parent's buffers, conversions, weights that are read directly.
SPECIAL = ("falcon_h1", "hrm_text", "t5", "mamba", "llama4_text", "rwkv", "llava", "neomme")
SAMPLE = random.Random(0).sample(MODEL_TYPES, 8) + [case for case in MODEL_TYPES if case[1] in SPECIAL]
CASES = [pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.peers) for case in MODEL_TYPES]
# A tower that is initialised through its weights, a parameter named like a scale, and experts that become layers.
COMPRESSED = [("vision", "gemma3"), ("causal", "gemma3n_text"), ("causal", "llama4_text")]

pytestmark = pytest.mark.usefixtures("exact", "bitsandbytes_as_reference")


def assert_same_outputs(got, expected, tolerance):
    for method in expected:
        assert relative_error(got[method], expected[method]) < tolerance, method


@pytest.mark.parametrize(("task", "model_type"), CASES)
def test_folders_pass_from_and_to_transformers(task, model_type, tmp_path):
    try:
        source, run = tiny_model_of(task, model_type)
    except UnbuildableError as error:
        pytest.skip(f"no tiny {model_type}: {error!s:.200}")
    source.save_pretrained(tmp_path / "dense")
    stock = type(source).from_pretrained(tmp_path / "dense")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not use")
        ours = pw.from_pretrained(tmp_path / "dense")
    assert type(ours) is type(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*(dict(model.named_buffers()) for model in (ours, stock)), rtol=0, atol=0)
    assert_same_outputs(run(ours), run(stock), 1e-5)

    # transformers has no 4-bit form of a stack of experts.
    experts = [name for name, module in ours.named_modules() if is_experts(module)]
    pw.save(pw.quantize_model(ours, "nf4", skip=experts), tmp_path / "nf4")
    expected = run(ours)
    assert_same_outputs(run(pw.from_pretrained(tmp_path / "nf4")), expected, 1e-5)
    assert_same_outputs(run(load_with_bitsandbytes(type(stock), tmp_path / "nf4")), expected, 1e-4)
    if experts:
        pw.save(pw.quantize_model(stock, "nf4"), tmp_path / "experts")
        assert_same_outputs(run(pw.from_pretrained(tmp_path / "experts")), run(stock), 1e-5)
        # transformers either refuses the folder, or opens it through our quantizer.
        with contextlib.suppress(RuntimeError, ValueError):
            opened = type(stock).from_pretrained(tmp_path / "experts", device_map="cpu")
            assert_same_outputs(run(opened), run(stock), 1e-5)

    # Through our quantizer: on the way in, and in our own layout.
    expected = run(pw.from_pretrained(tmp_path / "dense", format="q8_0"))
    packed = type(source).from_pretrained(tmp_path / "dense", quantization_config=pw.PackweightConfig("q8_0"))
    assert_same_outputs(run(packed), expected, 1e-5)
    packed.save_pretrained(tmp_path / "own")
    assert_same_outputs(run(pw.from_pretrained(tmp_path / "own")), expected, 1e-5)
    opened, report = type(source).from_pretrained(tmp_path / "own", output_loading_info=True)
    assert not any(report.values())
    assert_same_outputs(run(opened), expected, 1e-5)


@pytest.mark.parametrize(
    ("task", "model_type"),
    [pytest.param(*case, marks=() if case in COMPRESSED else pytest.mark.peers) for case in MODEL_TYPES],
)
def test_transformers_reads_our_compressed_tensors(task, model_type, tmp_path):
    pytest.importorskip("compressed_tensors")
    try:
        source, run = tiny_model_of(task, model_type)
    except UnbuildableError as error:
        pytest.skip(f"no tiny {model_type}: {error!s:.200}")
    source.save_pretrained(tmp_path / "dense")
    for format in ("w4a16", "fp8"):
        pw.save(ours := pw.quantize_model(pw.from_pretrained(tmp_path / "dense"), format), tmp_path / format)
        assert_same_outputs(run(pw.from_pretrained(tmp_path / format)), run(ours), 1e-5)
        theirs, report = type(source).from_pretrained(tmp_path / format, output_loading_info=True)
        assert not any(report.values())
        if hasattr(theirs, "hf_quantizer"):  # its first call does this, through a hook that `run` bypasses
            theirs.hf_quantizer.compressor.decompress_model(theirs)
        assert_same_outputs(run(theirs), run(ours), 1e-4)
