import fractions
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA

import packweight as pw
from packweight.checkpoints.folder import FolderCheckpoint, writing

NESTED = DATA / "bnb4/nf4_bf16_nested.safetensors"
STATE_KEY = "layer.weight.quant_state.bitsandbytes__nf4"


def write_json(file, content):
    file.write_text(json.dumps(content))


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def shards(tmp_path):
    """One layer, spread over two files."""
    items = list(load_file(NESTED).items())
    files = {}
    for number in (1, 2):
        name, tensors = f"model-0000{number}-of-00002.safetensors", dict(items[number - 1 :: 2])
        save_file(tensors, tmp_path / name)
        files |= dict.fromkeys(tensors, name)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": files})
    return tmp_path


@pytest.mark.parametrize("index", ["whole", "missing", "stale"])
def test_a_layer_may_span_shards(shards, index):
    if index == "missing":
        (shards / "model.safetensors.index.json").unlink()
    if index == "stale":
        write_json(shards / "model.safetensors.index.json", {"weight_map": {"a": "model-00001-of-00009.safetensors"}})
    state = pw.load(shards)
    assert torch.equal(state["layer.weight"].dequantize(), state["expected_weight"])
    assert [name for name in state if name.startswith("layer.")] == ["layer.weight"]


def test_a_missing_shard_is_named(shards):
    (shards / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(pw.PackweightError, match="model-00002-of-00002"):
        FolderCheckpoint(shards)


@pytest.mark.parametrize("entry", ["../other.safetensors", "{root}/other.safetensors", "..\\other.safetensors"])
def test_an_index_stays_inside_its_folder(tmp_path, entry):
    save_file({"a": torch.ones(1)}, tmp_path / "other.safetensors")
    (folder := tmp_path / "model").mkdir()
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": entry.format(root=tmp_path)}})
    with pytest.raises(pw.PackweightError, match="outside"):
        FolderCheckpoint(folder)


def test_standard_names_win_over_variants_and_adapters(tmp_path):
    for value, stem in enumerate(["diffusion_pytorch_model", "diffusion_pytorch_model.fp16", "adapter_model"]):
        save_file({"a": torch.tensor(value)}, tmp_path / f"{stem}.safetensors")
    assert pw.load(tmp_path)["a"] == 0


def test_describing_needs_no_torch():
    folders = [str(folder) for kind in ("bnb4", "exl2", "higgs") for folder in (DATA / kind).glob("models/*/")]
    code = (
        "import sys; from packweight.checkpoints.folder import FolderCheckpoint\n"
        "assert all(FolderCheckpoint(folder).tensors for folder in sys.argv[1:]) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *folders], check=True)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files_hold_only_tensors(tmp_path, zipped):
    file, state = tmp_path / "pytorch_model.bin", {"a": torch.randn(3, 4).t()}
    torch.save(state, file, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(dict(pw.load(tmp_path)), state)
    for bad in ({"a": fractions.Fraction(1, 2)}, {"a": 1}, [1], {"a": torch.ones(1).expand(1 << 40)}):
        torch.save(bad, file, _use_new_zipfile_serialization=zipped)
        with pytest.raises(pw.PackweightError, match="pytorch_model"):
            FolderCheckpoint(tmp_path)


@pytest.mark.parametrize("source", [NESTED, DATA / "chatglm/models/chatglm2_int4_bin/pytorch_model.bin"])
@pytest.mark.parametrize("length", [0, 5, 100, -1000])
def test_a_truncated_file_is_refused(tmp_path, source, length):
    (tmp_path / source.name).write_bytes(source.read_bytes()[:length])
    with pytest.raises(pw.PackweightError, match=source.name):
        FolderCheckpoint(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [1 << 40, 1 << 40]},
        {"shape": []},
        {"blocksize": 0},
        {"blocksize": 128},
        {"dtype": ["x"]},
        {"quant_type": "fp4"},
        {"nested_offset": float("nan")},
        {"nested_blocksize": None},
    ],
)
def test_a_damaged_quant_state_is_refused(tmp_path, change):
    tensors = load_file(NESTED)
    text = json.dumps(json.loads(bytes(tensors[STATE_KEY].tolist())) | change)
    save_file(tensors | {STATE_KEY: torch.tensor(list(text.encode()), dtype=torch.uint8)}, tmp_path / "a.safetensors")
    with pytest.raises(pw.PackweightError, match=r"a\.safetensors: tensor 'layer\.weight'"):
        pw.load(tmp_path)


@pytest.mark.parametrize("field", ["", ".absmax", ".nested_absmax", ".nested_quant_map", STATE_KEY[12:]])
def test_a_missing_field_is_refused(tmp_path, field):
    tensors = load_file(NESTED)
    del tensors[f"layer.weight{field}"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(pw.PackweightError, match=r"layer\.weight.*missing"):
        pw.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "key", "method"),
    [
        ({"quant_method": "aqlm"}, "a.weight", "aqlm"),
        (None, "a.qweight", "AWQ"),
        (None, "a.weight_packed", "compressed-tensors"),
        (None, "a.trellis", "EXL3"),
    ],
)
def test_other_methods_are_refused(tmp_path, settings, key, method):
    save_file({key: torch.ones(2, 2)}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", {"quantization_config": settings})
    with pytest.raises(pw.PackweightError, match=method):
        pw.load(tmp_path)


def test_padding_is_cut_only_where_the_config_gives_the_size(tmp_path):
    source = DATA / "exl2/models/qwen2_tied_sharded"
    for file in source.glob("*.safetensors"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    vocabulary = json.loads((source / "config.json").read_text())["vocab_size"]
    cut, padded = (pw.load(folder)["lm_head.weight"] for folder in (source, tmp_path))
    assert len(cut) == vocabulary < len(padded)
    assert torch.equal(cut.dequantize(), padded.dequantize()[:vocabulary])


def test_written_shards_suit_the_safetensors_library(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 64)
    state = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "scalar": torch.tensor(2.0, dtype=torch.float64),
        "empty": torch.ones(0, 3),
        "strided": torch.randn(8, 6).bfloat16().t(),
        "flags": torch.tensor([True, False]),
        "layer.bias": torch.randn(3),
    }
    pw.save(state, tmp_path / "new/model")
    index = json.loads((tmp_path / "new/model/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) == 3
    stored = {key: load_file(tmp_path / "new/model" / file)[key] for key, file in index.items()}
    torch.testing.assert_close(stored, state, rtol=0, atol=0)
    torch.testing.assert_close(dict(pw.load(tmp_path / "new/model")), state, rtol=0, atol=0)


def test_saving_over_the_source_replaces_only_its_weights(shards):
    (shards / "tokenizer.json").write_text("{}")
    write_json(shards / "config.json", {"hidden_size": 7})
    state = pw.load(shards)
    pw.save(state, shards)
    assert sorted(path.name for path in shards.iterdir()) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert json.loads((shards / "config.json").read_text())["hidden_size"] == 7
    assert torch.equal(pw.load(shards)["layer.weight"].dequantize(), state["expected_weight"])


@pytest.mark.parametrize(
    ("formats", "message"),
    [(["nf4", "int8"], "one layout"), (["int4", "int8"], "quantization_bit"), (["q8_0"], "gguf")],
)
def test_formats_that_share_no_layout_are_refused(tmp_path, formats, message):
    with pytest.raises(pw.PackweightError, match=message):
        pw.save({f"{name}.weight": pw.quantize(torch.randn(4, 64), name) for name in formats}, tmp_path / "model")
    assert not contents(tmp_path)
