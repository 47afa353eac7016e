import json
import os
import struct

import numpy as np
import pytest
import torch
from gguf_files import as_dense, contents
from safetensors.torch import load_file
from support import DATA

import packweight as pw
from packweight.checkpoints.gguf.importance import read_importance, write_importance
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.publishing import Output

FILES = json.loads((DATA / "gguf/files/index.json").read_text())
IMATRIX = DATA / "gguf/imatrix"


@pytest.mark.parametrize("case", FILES)
def test_a_loaded_state_saves_back(case, tmp_path):
    source, saved = DATA / "gguf/files" / FILES[case]["files"][0], tmp_path / "saved.gguf"
    pw.save(pw.load(source), saved)
    expected, state = load_file(DATA / f"gguf/files/{case}.expected.safetensors"), pw.load(saved)
    assert state.keys() == expected.keys()
    assert all(torch.equal(as_dense(state[name]), expected[name]) for name in expected)
    if not case.startswith(("split", "big_endian")):
        assert contents(saved) == contents(source)


@pytest.mark.parametrize("format", ["q4_k", "iq4_nl", "bf16", "f8_e4m3"])
def test_tiled_stacks_and_convolutions(format, tmp_path):
    state = {
        "stack": pw.quantize(torch.randn(2, 19, 256), format),
        "conv": pw.quantize(torch.randn(17, 64, 2, 2), format),
    }
    pw.save(state, tmp_path / "x.gguf")
    for name, weight in pw.load(tmp_path / "x.gguf").items():
        assert torch.equal(as_dense(weight), as_dense(state[name]))


def test_a_scale_beside_a_weight_is_kept(tmp_path):
    state = {"a.weight": torch.randn(2, 3, 40).to(torch.float8_e4m3fn), "a.scale": torch.tensor([2.0, 0.5])}
    pw.save(state, tmp_path / "first.gguf")
    loaded = pw.load(tmp_path / "first.gguf")
    assert list(loaded) == ["a.weight"]
    pw.save(loaded, tmp_path / "second.gguf")
    assert (tmp_path / "second.gguf").read_bytes() == (tmp_path / "first.gguf").read_bytes()


def test_values_get_the_types_that_llama_cpp_expects(tmp_path):
    values = {"a": 3, "b": -3, "c": 0.5, "d": True, "e": [1, 2], "f": ["x", "\u00e9"], "g": np.uint16(7), "h": 1 << 40}
    with Output(tmp_path / "x.gguf") as output:
        GGUFWriter(output, values, ()).write(())
    keys, _ = contents(tmp_path / "x.gguf")
    assert {name: value for name, (_, value) in keys.items()} == values
    names = [types[-1].name for types, _ in keys.values()]
    assert names == ["UINT32", "INT32", "FLOAT32", "BOOL", "INT32", "STRING", "UINT16", "INT64"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: pw.quantize(torch.randn(4, 64), "nf4"), "not a GGUF type"),
        (lambda: pw.quantize(torch.randn(4, 64), "q4_0").t(), "transposed"),
        (lambda: torch.cat([pw.quantize(torch.randn(4, 64), name) for name in ("q4_0", "q8_0")]), "one type"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.ones(2, dtype=torch.complex64), "no type"),
    ],
)
def test_a_refused_tensor_leaves_the_old_file(bad, message, tmp_path):
    (path := tmp_path / "x.gguf").write_bytes(b"old")
    with pytest.raises(pw.PackweightError, match=f"'bad'.*{message}"):
        pw.save({"good": torch.ones(3), "bad": bad()}, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "x.gguf").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(pw.PackweightError, match="No space left"):
        pw.save({"good": torch.ones(3)}, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_file_can_be_saved_over_itself(tmp_path):
    values = torch.randn(1 << 16)
    pw.save({"values": values}, tmp_path / "x.gguf")
    pw.save(pw.load(tmp_path / "x.gguf"), tmp_path / "x.gguf")
    assert torch.equal(pw.load(tmp_path / "x.gguf")["values"], values)


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_both_kinds_of_importance_matrix_are_read(suffix):
    expected = load_file(IMATRIX / "mixtral.imatrix.expected.safetensors")
    found = read_importance(IMATRIX / f"mixtral.imatrix.{suffix}")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(found[name].view(values.shape), values, rtol=1e-5, atol=0)


def test_an_importance_matrix_is_written_as_llama_cpp_does(tmp_path):
    theirs = pw.read_metadata(IMATRIX / "mixtral.imatrix.gguf")
    stored, keys = pw.load(IMATRIX / "mixtral.imatrix.gguf"), theirs["metadata"]
    names = [name.removesuffix(".counts") for name in stored if name.endswith(".counts")]
    statistics = {name: (stored[f"{name}.in_sum2"], stored[f"{name}.counts"]) for name in names}
    facts = [keys[f"imatrix.{key}"] for key in ("datasets", "chunk_count", "chunk_size")]
    with Output(tmp_path / "ours.gguf") as output:
        write_importance(output, statistics, *facts)
    ours = pw.read_metadata(tmp_path / "ours.gguf")
    assert all(ours[part].items() <= theirs[part].items() for part in ("metadata", "tensors"))
    assert all(torch.equal(tensor, stored[name]) for name, tensor in pw.load(tmp_path / "ours.gguf").items())


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"text, not numbers",
        (IMATRIX / "mixtral.imatrix.dat").read_bytes()[:300],
        struct.pack("<iibii", 1, 1, 97, 1, 1 << 30),
    ],
    ids=["empty", "text", "truncated", "huge"],
)
def test_a_damaged_importance_matrix_is_refused(content, tmp_path):
    (tmp_path / "x.dat").write_bytes(content)
    with pytest.raises(pw.PackweightError, match="not an importance matrix"):
        read_importance(tmp_path / "x.dat")


def test_a_file_past_the_readers_limits_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("packweight.checkpoints.gguf.writing.MAX_TENSORS", 2)
    with pytest.raises(pw.PackweightError, match="3 tensors, and the limit is 2"):
        pw.save(dict.fromkeys("abc", torch.ones(1)), tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_name_that_libggml_refuses_gets_a_warning(tmp_path):
    pw.save({"n" * 63: torch.ones(1)}, tmp_path / "x.gguf")
    with pytest.warns(UserWarning, match="libggml will not open"):
        pw.save({"n" * 64: torch.ones(1)}, tmp_path / "x.gguf")
