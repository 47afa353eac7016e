"""Which file is a model's vision tower."""

import shutil

import huggingface_hub
import pytest
from support import DATA

from packweight import PackweightError
from packweight.checkpoints.mmproj import choose_mmproj, locate_mmproj
from packweight.checkpoints.source import locate


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gemma-3-4b-it-UD-Q4_K_XL.gguf", ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"]),
        ("gemma-3-4b-it-Q4_K_M.gguf", ["mmproj-model-f16.gguf"]),
        ("Smol-256M-Q8_0.gguf", ["mmproj-Smol-256M-Q8_0.gguf", "mmproj-Smol-256M-f16.gguf"]),
        (
            "Smol-256M-Q4_0.gguf",
            ["mmproj-Smol-256M-f16.gguf", "mmproj-Smol-256M-Q8_0.gguf", "mmproj-Smol-500M-f16.gguf"],
        ),
        ("Q3-VL.i1-IQ3_XS.gguf", ["Q3-VL.mmproj-f16.gguf", "Q3-VL.mmproj-Q8_0.gguf", "other.mmproj-f16.gguf"]),
        ("m-Q8_0-00001-of-00002.gguf", ["mmproj-m-bf16.gguf", "mmproj-n-f16.gguf"]),
    ],
)
def test_the_choice_among_published_names(text, names):
    assert choose_mmproj("here", [text, *names[::-1]], text) == names[0]


@pytest.mark.parametrize(
    ("names", "message"), [([], "has no mmproj file"), (["mmproj-a.gguf", "mmproj-b.gguf"], "several models")]
)
def test_no_choice_is_guessed(names, message):
    with pytest.raises(PackweightError, match=message):
        choose_mmproj("here", ["m.gguf", *names], "m.gguf")


def place(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(DATA / "gguf" / "vision" / ("mmproj-" * ("mmproj" in name) + "gemma3.gguf"), folder / name)


def found(source, mmproj=True, **hub):
    return locate_mmproj(source, locate(source, **hub), mmproj, **hub)


def test_in_a_folder(tmp_path):
    place(tmp_path, "m-Q4_0.gguf", "m-F16.gguf", "Q8_0/m-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf")
    assert found(tmp_path / "m-Q4_0.gguf") == found(f"{tmp_path}:Q8_0") == tmp_path / "mmproj-F16.gguf"
    assert found(tmp_path / "m-Q4_0.gguf", f"{tmp_path}:BF16") == tmp_path / "mmproj-BF16.gguf"
    place(tmp_path, "tuned-Q4_0.gguf")
    with pytest.raises(PackweightError, match="holds several models"):
        found(tmp_path / "m-Q4_0.gguf")
    assert found(tmp_path / "m-Q4_0.gguf", tmp_path) == tmp_path / "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("mmproj", "expected", "revision"),
    [
        (True, "mmproj-F16.gguf", "v2"),
        ("owner/m:mmproj-Q8_0.gguf", "mmproj-Q8_0.gguf", "v2"),
        ("owner/other:Q8_0", "mmproj-Q8_0.gguf", None),
        ("owner/other", "mmproj-F16.gguf", None),
    ],
)
def test_on_the_hub(mmproj, expected, revision, tmp_path, monkeypatch):
    downloads = []

    def download(repo, allow_patterns, revision=None):
        downloads.append((*allow_patterns, revision))
        place(tmp_path, *allow_patterns)
        return str(tmp_path)

    names = ["README.md", "m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, **options: names)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert found("owner/m:Q4_0", mmproj, revision="v2") == tmp_path / expected
    assert downloads == [("m-Q4_0.gguf", "v2"), (expected, revision)]
