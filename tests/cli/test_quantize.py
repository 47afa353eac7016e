import json
import multiprocessing
import re
import shutil

import pytest
import torch
from folders import file_bytes
from support import DATA, relative_error

import packweight as pw
from packweight.checkpoints.gguf.importance import read_importance
from packweight.quantizer.calibration.calibrator import calibrating_model
from packweight.quantizer.calibration.request import Request
from packweight.quantizer.convert import quantize_checkpoint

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
        assert ("calibrating" in result.err) == (name != "none")
        with torch.no_grad():
            losses[name] = relative_error(pw.from_pretrained(output)(ids).logits, tiny.model(ids).logits)
    assert losses["plain"] == losses["wide"] < 0.7 * losses["none"]


@pytest.mark.parametrize(
    ("output", "flags"), [("x.gguf", []), ("x", ["--format", "exl2"]), ("x", ["--format", "higgs"])]
)
@pytest.mark.parametrize("calibration", [["--calibration", "none"], ["--calibration-tokens", "64"]], ids=str)
def test_size_limits_the_whole_output_and_a_dry_run_tells_it(run, tiny, tmp_path, output, flags, calibration):
    limit = 64_000 if output == "x.gguf" else 170_000 if "exl2" in flags else 200_000
    arguments = ["quantize", tiny.path, tmp_path / "new" / output, "--size", f"{limit / 1000}kB", *flags, *calibration]
    plan = run(*arguments, "--dry-run")
    assert (plan.status, list(tmp_path.iterdir())) == (0, []), plan.err
    assert "model.layers.1.mlp.up_proj.weight" in plan.out
    assert run(*arguments).status == 0
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    told = int(re.search(r"\(([\d,]+) bytes\)", plan.out)[1].replace(",", ""))
    assert size <= told <= limit
    assert size > 0.95 * limit or output == "x"  # a folder's allowance for its extras is much for so small a model
    assert told > 0.9 * limit


def test_the_summary_tells_of_fallback_types(run, tiny, tmp_path):
    for flags in (["--dry-run"], []):
        summary = run("quantize", tiny.path, tmp_path / "x.gguf", "--format", "q3_k_m", *flags).out
        assert "14 of 14 layers have rows of 64 or 96 values, which do not fit the blocks of q3_k_m" in summary
    assert "fallback" not in run("quantize", tiny.path, tmp_path / "y.gguf", "--format", "q8_0").out


def windows(tiny, request):
    with calibrating_model(tiny.model, request, tiny.tokenizer) as calibrator:
        calibrator.measure()
        return calibrator.store["text"]["windows"].clone()


def test_chats_calibrate_as_their_template_writes_them(run, tiny, tmp_path):
    messages = [{"role": "user", "content": TEXT[:300]}, {"role": "assistant", "content": TEXT[100:]}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    ids = tiny.tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"][0]
    expected = windows(tiny, Request.of(ids))
    assert windows(tiny, Request.of(chats))[: len(expected)].equal(expected)

    # The sampled windows do not count for the importance matrix.
    options = "--format", "q4_0", "--calibration", chats, "--save-imatrix", tmp_path / "chats.gguf"
    assert run("quantize", tiny.path, tmp_path / "x.gguf", *options).status == 0
    quantize_checkpoint(tiny.path, tmp_path / "y.gguf", "q4_0", calibration=ids, save_imatrix=tmp_path / "ids.gguf")
    torch.testing.assert_close(read_importance(tmp_path / "chats.gguf"), read_importance(tmp_path / "ids.gguf"))


def test_a_chat_model_samples_chats_too(tiny):
    texts = tiny.tokenizer.batch_decode(windows(tiny, Request.of("self", 512)))
    assert [text.startswith("[user]") for text in texts] == [True, False, True, False]


def test_the_model_adds_a_window_of_its_own_to_four_of_a_text(tiny):
    one, other = (windows(tiny, Request.of(TEXT * 4, 1024, seed)) for seed in (0, 1))
    assert one.eq(other).all(dim=1).tolist() == [True] * 8 + [False] * 2
    assert tiny.tokenizer.decode(one[8]).startswith("[user]")


def test_calibrating_from_python_starts_no_process(tiny, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)  # as in a pool, which may have no children
    assert tiny.tokenizer.decode(windows(tiny, Request.of(TEXT, 128))[-1]).startswith("[user]")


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
        (["--size", "big"], "such as 900MB"),
        (["--size", "1kB"], "takes at least 0.0"),
        (["--size", "1MB", "--bits", "5"], "not both"),
        (["--size", "1MB", "--format", "q4_k_m"], "takes no --size"),
        (["--format", "q4_0", "--effort", "most"], "one of quick, normal, best"),
        (["--format", "q4_0", "--effort", "best", "--calibration", "none"], "needs a calibration"),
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
