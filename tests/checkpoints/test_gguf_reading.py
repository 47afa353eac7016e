import contextlib
import gc
import io
import json
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf_files import FILES, write_gguf
from safetensors.torch import load_file
from support import DATA

import packweight as pw
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.gguf.types import TYPE_IDS

CASES = json.loads((FILES / "index.json").read_text())
TYPES = load_file(DATA / "gguf" / "types.safetensors")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def values(tensor):
    return tensor.dequantize() if isinstance(tensor, pw.PackedTensor) else tensor.float()


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def entry(name, shape, type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)


def write_raw(path, tensors):
    """For the types that the gguf package does not know. `tensors` is {name: (type, shape, bytes)}."""
    header, data = start(len(tensors)), b""
    for name, (kind, shape, content) in tensors.items():
        header += entry(name, shape, TYPE_IDS[kind], len(data))
        data += content + bytes(-len(content) % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


@pytest.mark.parametrize("case", CASES)
def test_every_container_variant_from_any_shard(case):
    expected = load_file(FILES / f"{case}.expected.safetensors")
    for file in CASES[case]["files"]:
        state, described = pw.load(FILES / file), pw.read_metadata(FILES / file)
        assert state.keys() == expected.keys()
        assert {k: v for k, v in described["metadata"].items() if not k.startswith("split.")} == CASES[case]["metadata"]
        for name, tensor in state.items():
            assert torch.equal(values(tensor), expected[name]), name
            assert described["tensors"][name]["format"] == CASES[case]["types"][name].lower()
            assert described["tensors"][name]["shape"] == tensor.shape


def test_every_type(tmp_path):
    kinds = [key.removesuffix(".blocks") for key in TYPES if key.endswith(".blocks")]
    stored = {kind: (kind.lower(), (8, 512), TYPES[f"{kind}.blocks"].numpy().tobytes()) for kind in kinds}
    state = pw.load(write_raw(tmp_path / "types", stored))
    assert len(state) == 26
    for kind, tensor in state.items():
        assert tensor.format == kind.lower()
        assert torch.equal(tensor.dequantize(), TYPES[f"{kind}.expected"])


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
@pytest.mark.parametrize(("shape", "scales"), [((8, 512), [0.3]), ((2, 4, 512), [0.3]), ((2, 4, 512), [0.3, 7.0])])
def test_a_scale_tensor_multiplies_its_weight(tmp_path, kind, shape, scales):
    scales = torch.tensor(scales)
    stored = {
        "x.weight": (kind.lower(), shape, TYPES[f"{kind}.blocks"].numpy().tobytes()),
        "x.scale": ("f32", scales.shape, scales.numpy().tobytes()),
        "x.input_scale": ("f32", (1,), bytes(4)),
    }
    state = pw.load(write_raw(tmp_path / "scaled", stored))
    assert list(state) == ["x.weight", "x.input_scale"]
    expected = TYPES[f"{kind}.expected"].view(len(scales), -1) * scales[:, None]
    assert torch.equal(state["x.weight"].dequantize(), expected.view(shape))


def test_f8_rows_of_any_length_scalars_and_empty_tensors(tmp_path):
    weight = torch.randn(3, 37).to(torch.float8_e4m3fn)
    stored = {
        "odd": ("f8_e4m3", (3, 37), weight.view(torch.uint8).numpy().tobytes()),
        "scalar": ("f32", (), struct.pack("<f", 2.5)),
        "empty": ("q8_0", (0, 32), b""),
    }
    state = pw.load(write_raw(tmp_path / "odd", stored))
    assert torch.equal(state["odd"].dequantize(), weight.float())
    assert (state["scalar"].tolist(), state["empty"].shape) == (2.5, (0, 32))


def test_plain_types_keep_their_dtype():
    state = pw.load(FILES / "integers_f64.gguf")
    assert [t.dtype for t in state.values()] == [torch.int8, torch.int16, torch.int32, torch.int64, torch.float64]
    assert type(pw.load(FILES / "bf16.gguf")["linear.weight"]) is torch.Tensor


def test_a_loaded_state_passes_through_a_weights_only_load():
    state, buffer = pw.load(FILES / "version2.gguf"), io.BytesIO()
    torch.save(state, buffer)
    restored = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert all(torch.equal(values(restored[name]), values(tensor)) for name, tensor in state.items())


def test_metadata_needs_no_torch():
    code = "import sys, packweight; packweight.read_metadata(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, FILES / "metadata.gguf"]).returncode == 0


@linux_only
def test_writes_stay_in_memory_and_dropping_the_tensors_releases_the_file(tmp_path):
    path = Path(shutil.copy(FILES / "version2.gguf", tmp_path))
    state = pw.load(path)
    state["a.bias"].add_(1)
    assert path.read_bytes() == (FILES / "version2.gguf").read_bytes()
    assert str(path) in Path("/proc/self/maps").read_text()
    del state
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


@linux_only
def test_release_frees_a_tensors_pages_and_spares_its_neighbours(tmp_path):
    path = write_gguf(tmp_path / "x.gguf", {}, {name: np.ones(1 << 18, np.float32) for name in "ab"})

    def resident_kilobytes():
        return int(Path("/proc/self/smaps").read_text().partition(str(path))[2].partition("Rss:")[2].split()[0])

    checkpoint = GGUFCheckpoint(path)
    first, second = checkpoint.read("a"), checkpoint.read("b").add_(1)
    assert first.sum() == 1 << 18
    before = resident_kilobytes()
    checkpoint.release("a")
    assert before - resident_kilobytes() > 1000
    assert (first.unique().tolist(), second.unique().tolist()) == ([1], [2])


def array(kind, length):
    return struct.pack("<IQ", kind, length)


ARRAY_KEY = start(keys=1) + text("k") + struct.pack("<I", 9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (start(tensors=1 << 60), "tensors, and the limit"),
        (start(keys=1 << 60), "keys, and the limit"),
        (start(keys=1) + struct.pack("<Q", 1 << 60), "for a name, and the limit"),
        (start(keys=1) + text("k") + struct.pack("<IQ", 8, 1 << 60), "header would take"),
        (start(keys=1) + text("k") + struct.pack("<I", 77), "unknown value type 77"),
        (start(keys=2), "occurs twice"),
        (ARRAY_KEY + array(8, 1 << 40), "array items, and the limit"),
        (ARRAY_KEY + array(9, 1 << 20), "arrays, and the limit"),
        (ARRAY_KEY + array(9, 1) * 100, "nested arrays"),
        (start(keys=1) + text("general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (start(1) + entry("w", (1,) * 9), "dimensions for 'w'"),
        (start(1) + entry("w", (0, 1 << 63)), "values for 'w'"),
        (start(1) + entry("w", (4, 32), type_id=99), "'w' has the unknown type 99"),
        (start(1) + entry("w", (4, 33), type_id=8), "blocks of 32"),
        (start(1) + entry("w", (8,), offset=1 << 63), "truncated.*'w'"),
        (start(2) + entry("a", (16,)) + entry("b", (16,), offset=32), "'a' and 'b' overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_headers_are_explained(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content + bytes(256))
    with pytest.raises(pw.PackweightError, match=rf"bad\.gguf.*{message}"):
        pw.load(tmp_path / "bad.gguf")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    content = (FILES / "metadata.gguf").read_bytes()
    for size in range(1, len(content) - 32, 7):
        (tmp_path / "cut.gguf").write_bytes(content[:size])
        with pytest.raises(pw.PackweightError, match="truncated"):
            pw.load(tmp_path / "cut.gguf")


@pytest.mark.parametrize("case", ["metadata", "conv5d_prefixed", "big_endian"])
def test_mutated_headers_load_or_are_refused(tmp_path, case):
    content, generator, opened = (FILES / f"{case}.gguf").read_bytes(), random.Random(case), 0
    for trial in range(150):
        mutated = bytearray(content)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(4, 900)] = generator.choice([0, 1, 8, 9, 255, generator.randrange(256)])
        (tmp_path / str(trial)).write_bytes(mutated)
        with contextlib.suppress(pw.PackweightError):
            state = pw.load(tmp_path / str(trial))
            assert sum(tensor.nbytes for tensor in state.values()) <= 32 * len(content)
            opened += 1
    assert 0 < opened < 150


def test_a_wrong_original_shape_and_rotated_weights_are_refused(tmp_path):
    tensors = {"w": np.ones((2, 32), np.float32)}
    with pytest.raises(pw.PackweightError, match=r"orig_shape\.w"):
        pw.load(write_gguf(tmp_path / "shape", {"comfy.gguf.orig_shape.w": [3, 32]}, tensors))
    rotated = write_gguf(tmp_path / "rotated", {"prism.hadamard.block_size": 32}, tensors)
    assert "w" in pw.read_metadata(rotated)["tensors"]
    with pytest.raises(pw.PackweightError, match=r"prism\.hadamard"):
        pw.load(rotated)


def test_missing_renamed_and_mixed_up_shards_are_named(tmp_path):
    first, second, third = CASES["split"]["files"]
    for name in (first, third):
        shutil.copy(FILES / name, tmp_path)
    with pytest.raises(pw.PackweightError, match=f"{second} is missing"):
        pw.load(tmp_path / third)
    shutil.copy(FILES / third, tmp_path / second)
    with pytest.raises(pw.PackweightError, match=f"{second} is not shard 2"):
        pw.load(tmp_path / first)
    with pytest.raises(pw.PackweightError, match="one of 3 shards"):
        pw.load(shutil.copy(FILES / first, tmp_path / "renamed.gguf"))
