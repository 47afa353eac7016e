import shutil

import pytest
import torch
from folders import file_bytes
from support import DATA, relative_error

import packweight as pw

TEXT = "It was the best of times, it was the worst of times; it was the age of wisdom.\n" * 12

pytestmark = pytest.mark.filterwarnings("ignore:.*gets no tokenizer")


def test_a_text_file_calibrates_in_any_encoding(run, tiny, tmp_path):
    (plain := tmp_path / "plain.txt").write_text(TEXT)
    (wide := tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    losses, ids = {}, torch.tensor([tiny.tokenizer.encode(TEXT[:100])])
    for name, text in (("plain", plain), ("wide", wide), ("none", "none")):
        output = tmp_path / f"{name}.gguf"
        result = run("quantize", tiny.path, output, "--format", "gguf", "--bits", 5, "--calibration", text)
        assert result.status == 0
        assert ("measuring sensitivities" in result.err) == (name != "none")
        with torch.no_grad():
            losses[name] = relative_error(pw.from_pretrained(output)(ids).logits, tiny.model(ids).logits)
    assert losses["plain"] == losses["wide"] < 0.7 * losses["none"]


def test_a_loaded_model_finds_its_own_tokenizer(tiny, tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    models = [
        pw.quantize_model(pw.from_pretrained(tiny.path), "q4_0", calibration=given)
        for given in (path, str(path), TEXT, None)
    ]
    weights = [model.model.layers[0].mlp.up_proj.weight.dequantize() for model in models]
    assert [weight.equal(weights[0]) for weight in weights] == [True, True, True, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "gguf"], "needs bits"),
        (["--format", "gguf", "--bits", "2.5"], "at least 4.5 bits"),
        (["--format", "q4_0", "--calibration", "no such file.txt"], "cannot read the text file"),
        (["--format", "q4_0", "--save-imatrix", "imatrix.gguf"], "need a --calibration"),
        (["--format", "q4_0", "--calibration", "self", "--imatrix", "imatrix.gguf"], "not both"),
    ],
)
def test_refusals(refusal, tiny, tmp_path, flags, message):
    assert message in refusal("quantize", tiny.path, tmp_path / "x.gguf", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*already quantized")
def test_it_prints_a_table_and_needs_force_to_overwrite(run, refusal, tmp_path):
    (output := tmp_path / "x.gguf").write_bytes(b"old")
    arguments = ["quantize", DATA / "gguf/models/qwen3.gguf", output, "--format", "Q4_0"]
    assert "--force" in refusal(*arguments)
    assert output.read_bytes() == b"old"
    result = run(*arguments, "--force")
    assert result.status == 0
    assert "q4_0" in result.out
    assert "4.50 bits per weight" in result.out


CALIBRATED = ("--format", "q4_0", "--calibration-tokens", 32)


@pytest.mark.parametrize(
    "arguments",
    [
        ("m.gguf", "m.gguf", "--format", "q8_0"),
        ("m.gguf", "link.gguf", "--format", "q8_0"),
        ("folder", "folder", "--format", "nf4"),
        ("folder/model.safetensors", "folder", "--format", "nf4"),
        ("folder", "m.gguf", "--format", "q4_0", "--imatrix", "m.gguf"),
        ("m.gguf", "x.gguf", *CALIBRATED, "--calibration", "self", "--save-imatrix", "m.gguf"),
        ("folder", "x.gguf", *CALIBRATED, "--calibration", "self", "--save-imatrix", "folder/tokenizer.json"),
        ("folder", "x.gguf", *CALIBRATED, "--calibration", "text.txt", "--save-imatrix", "text.txt"),
    ],
)
def test_no_output_may_be_an_input(arguments, run, refusal, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("quantize", shutil.copytree(tiny.path, "folder"), "m.gguf", "--format", "f16")
    (tmp_path / "link.gguf").symlink_to("m.gguf")
    (tmp_path / "text.txt").write_text("Some words. " * 99)
    before = file_bytes(tmp_path)
    assert "an input" in refusal("quantize", *arguments, "--force")
    assert file_bytes(tmp_path) == before


def test_every_path_may_start_at_home(run, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(shutil.copytree(tiny.path, tmp_path / "source"))
    (tmp_path / "text.txt").write_text("Some words. " * 99)
    kept = ("--calibration", "~/text.txt", "--statistics", "~/kept", "--save-imatrix", "~/imatrix.gguf")
    assert run("quantize", "~/source", "~/a.gguf", *CALIBRATED, *kept).status == 0
    assert run("quantize", "~/source", "~/b.gguf", "--format", "q4_0", "--imatrix", "~/imatrix.gguf").status == 0
    assert run("eval", "~/a.gguf", "--reference", "~/source", "--text", "~/text.txt", "--plot", "~/a.svg").status == 0
    made = {"source", "text.txt", "kept", "imatrix.gguf", "a.gguf", "b.gguf", "a.svg"}
    assert {path.name for path in tmp_path.iterdir() if path.name[0] != "."} == made
    assert not (tmp_path / "source/~").exists()
