"""The stated limits, the cost of opening (counted, not timed), and that nothing in a checkpoint is run."""

import json
import shutil
import struct
import sys
import tracemalloc

import jinja2
import numpy as np
import pytest
import torch
from folders import edit_json
from gguf_files import MODELS, read_gguf, write_gguf
from safetensors.torch import save_file
from support import DATA

import packweight as pw
from packweight.checkpoints.folder import files
from packweight.checkpoints.gguf import header
from packweight.checkpoints.gguf.values import pack_string
from packweight.cli import main

FOLDER = DATA / "bnb4/models/llama_nf4_nested"


def cost(call):
    """How many functions it calls, and the peak of Python's memory."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    tracemalloc.start()
    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return calls, peak


def gguf_start(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def one_key(layout, *numbers):
    return gguf_start(0, 1, pack_string("key") + struct.pack("<" + layout, *numbers))


OVER_A_LIMIT = {
    "tensors": gguf_start(header.MAX_TENSORS + 1, 0),
    "keys": gguf_start(0, header.MAX_KEYS + 1),
    "name": gguf_start(0, 1, struct.pack("<Q", header.MAX_NAME_BYTES + 1)),
    "string": one_key("IQ", 8, header.MAX_HEADER_BYTES),
    "items": one_key("IIQ", 9, 8, header.MAX_ARRAY_ITEMS + 1),
    "arrays": one_key("IIQ", 9, 9, header.MAX_ARRAYS + 1),
    "nesting": one_key("I" + "IQ" * header.MAX_NESTING, 9, *[9, 1] * header.MAX_NESTING),
    "dimensions": gguf_start(1, 0, pack_string("x") + struct.pack("<I", header.MAX_DIMENSIONS + 1)),
    "values": gguf_start(1, 0, pack_string("x") + struct.pack("<IQQIQ", 2, header.MAX_VALUES, 2, 0, 0)),
}


@pytest.mark.parametrize("limit", OVER_A_LIMIT)
def test_gguf_limits_are_refused_before_the_work(limit, tmp_path):
    with (tmp_path / "x").open("wb") as file:
        file.write(OVER_A_LIMIT[limit])
        file.truncate(2 * header.MAX_HEADER_BYTES)  # a hole, which holds all that the header declares
    read = pw.read_metadata

    def refuse():
        with pytest.raises(pw.PackweightError, match="the limit is"):
            read(tmp_path / "x")

    calls, peak = cost(refuse)
    assert calls < 10_000 and peak < 1 << 20


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "model")


def test_json_limits(folder):
    edit_json(folder / "config.json", deep=json.loads("[" * files.MAX_JSON_NESTING + "]" * files.MAX_JSON_NESTING))
    with pytest.raises(pw.PackweightError, match="levels of nesting"):
        pw.read_metadata(folder)
    with (folder / "config.json").open("ab") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    with pytest.raises(pw.PackweightError, match=r"limit is \S+ bytes"):
        pw.read_metadata(folder)


def test_too_many_dimensions(tmp_path):
    entry = json.dumps({"x": {"dtype": "U8", "shape": [1] * (files.MAX_DIMENSIONS + 1), "data_offsets": [0, 1]}})
    (tmp_path / "x").write_bytes(pack_string(entry) + b"\0")
    with pytest.raises(pw.PackweightError, match="not supported"):
        pw.load(tmp_path / "x")


def test_views_cannot_make_a_small_file_large(tmp_path):
    view = torch.zeros(1).expand(1 << 17)
    torch.save({str(index): view for index in range(100)}, tmp_path / "x.bin")
    with pytest.raises(pw.PackweightError, match="not a plain tensor"):
        pw.load(tmp_path / "x.bin")


def test_a_config_cannot_ask_for_a_huge_buffer(folder):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "partial_rotary_factor": 1e7}
    edit_json(folder / "config.json", rope_parameters=rope)
    with pytest.raises(pw.PackweightError, match="inv_freq, and the limit"):
        pw.from_pretrained(folder)


@pytest.mark.parametrize(
    "settings",
    [{"model_type": "llama", "num_labels": 10**7}, {"model_type": "llava", "text_config": {"num_hidden_layers": 2000}}],
)
def test_a_config_inside_a_gguf_file_has_a_folders_limits(settings, tmp_path):
    with pytest.raises(pw.PackweightError, match="more than its tensors can hold"):
        pw.from_pretrained(write_gguf(tmp_path / "x.gguf", {"config": json.dumps(settings)}))


def many_gguf_tensors(path, count):
    return write_gguf(path, {}, {f"{index}.weight": (np.zeros((1, 18), np.uint8), "Q4_0") for index in range(count)})


def many_layers(path, count):
    path.mkdir()
    (path / "config.json").write_text('{"quantization_bit": 4}')
    layer = {"weight": torch.zeros(1, 16, dtype=torch.int8), "weight_scale": torch.ones(1)}
    save_file({f"{i}.{name}": layer[name].clone() for i in range(count) for name in layer}, path / "model.safetensors")
    return path


def many_tokens(path, count):
    keys = {"model": "llama", "tokens": [f"{index:05}" for index in range(10 * count)]}
    return write_gguf(path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("write", "read"), [(many_gguf_tensors, "load"), (many_layers, "load"), (many_tokens, "load_tokenizer")]
)
def test_ten_times_as_much_costs_ten_times_as_much(write, read, tmp_path):
    small, large = write(tmp_path / "small", 20), write(tmp_path / "large", 200)
    read = getattr(pw, read)
    read(small)  # imports
    for little, much in zip(cost(lambda: read(small)), cost(lambda: read(large)), strict=True):
        assert much < 12 * little


def test_code_beside_the_weights_is_not_run(folder):
    mark = folder / "ran"
    (folder / "custom_generate").mkdir()
    for name in ("code.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(mark)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"})
    tokenizer = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["code.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    pw.from_pretrained(folder).generate(torch.tensor([[1, 2]]), max_new_tokens=1)
    with pytest.raises(pw.PackweightError):
        pw.load_tokenizer(folder)
    assert not mark.exists()


def with_template(path, template):
    keys, tensors = read_gguf(MODELS / "llama.gguf")
    keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a"]}
    return write_gguf(path, keys | {"tokenizer.chat_template": template}, tensors)


@pytest.mark.parametrize("template", ["{{ messages.__class__.__name__ }}", "{{ messages.clear() }}"])
def test_chat_templates_run_in_the_sandbox(template, tmp_path):
    tokenizer = pw.load_tokenizer(with_template(tmp_path / "x.gguf", template))
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}])


def test_a_failing_template_gets_one_message(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["generate", str(with_template(tmp_path / "x.gguf", "{{ range(10**9) }}")), "--prompt", "a"])
    assert "chat template failed" in capsys.readouterr().err
