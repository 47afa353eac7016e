import fnmatch
import json
import os
import shutil
import struct
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from gguf_files import FILES
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file

import packweight as pw
from packweight.checkpoints.adapter import locate_adapter
from packweight.checkpoints.gguf.types import TYPE_IDS
from packweight.checkpoints.source import locate

SHARDS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
QUANTIZED = [f"m-{tag}.gguf" for tag in ("Q4_K", "Q4_K_M", "IQ4_XS", "F16", "BF16", "Q6_K", "UD-Q6_K")]
REPOSITORIES = {
    "owner/many": ["README.md", "config.json", "mmproj-F16.gguf", *QUANTIZED, *SHARDS],
    "owner/one": ["config.json", "m.gguf", "mmproj-F16.gguf"],
    "owner/adapter": ["adapter_config.json", "adapter_model.safetensors"],
    "owner/early": ["adapter_config.json", "adapter_model.bin", "training_args.bin"],
    "owner/both": [
        *("adapter_config.json", "adapter_model.safetensors", "tokenizer.model", "model.safetensors", "lora.gguf"),
        "checkpoint-5/adapter_model.safetensors",
    ],
    "owner/pipeline": ["model_index.json", "transformer/diffusion_pytorch_model.safetensors"],
    "owner/dense": [
        *("config.json", "tokenizer.model", "model.safetensors", "consolidated.safetensors", "pytorch_model.bin"),
        *("modeling.py", "onnx/config.json", "m.gguf", "encoder/config.json", "encoder/model.safetensors"),
    ],
}


class Hub:
    """Stands in for the client's two calls, and records what they are asked."""

    def __init__(self, cache):
        self.cache, self.online, self.fetched, self.options = cache, True, [], []

    def list_repo_files(self, repo, **options):
        if not self.online:
            raise ConnectionError("no route")
        self.options.append(options)
        return REPOSITORIES[repo]

    def snapshot_download(self, repo, allow_patterns=(), **options):
        self.options.append(options)
        for name in REPOSITORIES[repo]:
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in allow_patterns):
                self.fetched.append(name)
                (self.cache / repo / name).parent.mkdir(parents=True, exist_ok=True)
                (self.cache / repo / name).touch()
        if not (self.cache / repo).exists():
            raise LocalEntryNotFoundError("not cached")
        return self.cache / repo


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("owner/many:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("owner/many:q4_k", ["m-Q4_K.gguf"]),
        ("owner/many:F16", ["m-F16.gguf"]),
        ("owner/many:Q6_K", ["m-Q6_K.gguf"]),
        ("owner/many:UD-Q6_K", ["m-UD-Q6_K.gguf"]),
        ("owner/many:Q8_0", SHARDS),
        ("owner/many:mmproj-F16.gguf", ["mmproj-F16.gguf"]),
        ("owner/one", ["m.gguf"]),
    ],
)
def test_only_the_chosen_gguf_is_downloaded(hub, source, files):
    assert locate(source) == hub.cache / source.partition(":")[0] / files[0]
    assert hub.fetched == files


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ({}, ["config.json", "tokenizer.model", "model.safetensors"]),
        ({"weights": False}, ["config.json", "tokenizer.model"]),
        ({"subfolder": "encoder"}, ["encoder/config.json", "encoder/model.safetensors"]),
    ],
)
def test_a_folder_is_downloaded_without_code_or_second_copies(hub, options, files):
    assert locate("owner/dense", **options) == (hub.cache / "owner/dense" / files[0]).parent
    assert hub.fetched == files


def test_hub_options_pass_through_and_others_are_refused(hub):
    locate("owner/one", revision="v2", token="t")
    assert hub.options == [{"revision": "v2", "token": "t"}] * 2
    with pytest.raises(pw.PackweightError, match="unknown option 'revison'"):
        pw.load("owner/one", revison="v2")


def test_the_cache_serves_when_the_hub_is_out_of_reach(hub):
    path = locate("owner/many:Q4_K_M")
    hub.online = False
    assert locate("owner/many:Q4_K_M") == locate("owner/many:Q4_K_M", local_files_only=True) == path
    with pytest.raises(pw.PackweightError, match=r"owner/one.*no route"):
        locate("owner/one")
    with pytest.raises(pw.PackweightError, match="not in the Hub cache"):
        locate("owner/one", local_files_only=True)


@pytest.mark.parametrize("source", ["owner/many", "owner/many:Q4_XS"])
def test_an_open_choice_lists_the_files_and_downloads_none(hub, source):
    with pytest.raises(pw.PackweightError, match="m-Q4_K_M"):
        locate(source)
    assert not hub.fetched


def test_a_missing_file_is_not_looked_for_on_the_hub(hub, tmp_path):
    for source in ("models/absent.gguf", "./absent", tmp_path / "absent"):
        with pytest.raises(pw.PackweightError, match=r"absent.* does not exist"):
            pw.load(source)
    assert not hub.options


@pytest.mark.parametrize(
    ("url", "way_out"),
    [
        ("https://huggingface.co/owner/one", "give owner/one"),
        ("https://huggingface.co/owner/one/tree/main", "give owner/one"),
        ("https://hf.co/owner/many/resolve/main/Q8_0/m.gguf?download=true", "give owner/many:Q8_0/m.gguf"),
        ("http://example.invalid/m.gguf", "owner/repo:FILE"),
    ],
)
def test_a_url_is_refused_with_the_source_to_give(hub, url, way_out):
    for source in (url, Path(url)):
        with pytest.raises(pw.PackweightError, match=f"not a URL.*{way_out}$"):
            pw.load(source)
    assert not hub.options


@pytest.mark.parametrize(("repo", "message"), [("owner/adapter", "peft adapter"), ("owner/pipeline", "its components")])
def test_an_adapter_or_a_pipeline_is_named_for_what_it_is(hub, tmp_path, repo, message):
    for source in (repo, hub.snapshot_download(repo, allow_patterns=["*"])):
        with pytest.raises(pw.PackweightError, match=message):
            pw.load(source)
        assert locate(source, weights=False) == tmp_path / repo  # it may hold a tokenizer


@pytest.mark.parametrize(
    ("repo", "files"),
    [
        ("owner/early", ["adapter_config.json", "adapter_model.bin"]),
        ("owner/both", ["adapter_config.json", "adapter_model.safetensors", "tokenizer.model"]),
    ],
)
def test_only_an_adapter_and_its_tokenizer_are_downloaded(hub, repo, files):
    assert locate_adapter(repo, revision="v2") == hub.cache / repo / files[1]
    assert hub.fetched == files
    assert all(options["revision"] == "v2" for options in hub.options)


def test_a_model_is_not_downloaded_for_an_adapter(hub):
    with pytest.raises(pw.PackweightError, match="is no adapter"):
        locate_adapter("owner/dense", subfolder="encoder")
    assert hub.fetched == ["encoder/config.json"]


def test_the_content_decides_what_a_file_is(tmp_path):
    assert "a.weight" in pw.load(shutil.copy(FILES / "version2.gguf", tmp_path / "a.safetensors"))
    save_file({"x": torch.ones(2)}, tmp_path / "b.gguf")
    assert pw.load(tmp_path / "b.gguf")["x"].tolist() == [1, 1]


def test_a_folder_of_gguf_files(tmp_path):
    with pytest.raises(pw.PackweightError, match="holds no GGUF file"):
        pw.load(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    for shard in FILES.glob("split-*.gguf"):
        shutil.copy(shard, tmp_path)
    assert len(pw.load(tmp_path)) == 5
    shutil.copy(FILES / "bf16.gguf", tmp_path / "m-BF16.gguf")
    with pytest.raises(pw.PackweightError, match="several GGUF files"):
        pw.load(tmp_path)
    assert "pad_token" in pw.load(f"{tmp_path}:bf16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML page"),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"Entry not found", "not a GGUF"),
    ],
)
def test_what_is_no_checkpoint_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    for source in (tmp_path / "model.gguf", tmp_path):
        with pytest.raises(pw.PackweightError, match=rf"model\.gguf.*{message}"):
            pw.load(source)


@pytest.mark.skipif(sys.platform != "linux", reason="needs files with holes")
@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_a_file_larger_than_memory_opens(tmp_path, container):
    size = 1 << 39
    if container == "gguf":
        header = b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"w", 1, size, TYPE_IDS["i8"], 0)
        header += bytes(-len(header) % 32)
    else:
        text = json.dumps({"w": {"dtype": "I8", "shape": [size], "data_offsets": [0, size]}}).encode()
        header = struct.pack("<Q", len(text)) + text
    (path := tmp_path / "model").write_bytes(header)
    os.truncate(path, len(header) + size)
    try:
        assert pw.load(path)["w"][-2:].tolist() == [0, 0]
    finally:
        path.unlink()  # pytest keeps its last folders, and a backup might fill the hole
