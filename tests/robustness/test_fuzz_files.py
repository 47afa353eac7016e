"""A damaged checkpoint either loads or is refused with a PackweightError, quickly and in little memory."""

import functools
import json
import re
import shutil
import struct

import pytest
import torch
from fuzzing import WILD, damage_bytes, damage_json, damage_tensor, fuzz, use_model, use_weight
from gguf_files import CONVERTED, FILES, MODELS, write_gguf
from integer_folders import GOLDEN, modelopt_folder, write_folder
from safetensors.torch import load_file, save_file
from support import DATA
from tiny_models import tiny_model

import packweight as pw
from packweight.checkpoints.gguf.header import parse_header
from packweight.checkpoints.gguf.importance import read_importance
from packweight.checkpoints.gguf.values import pack_string, pack_value

GGUF_MODELS = sorted([*MODELS.glob("*.gguf"), *CONVERTED.glob("*.gguf")])


@functools.cache
def parsed(path):
    data = path.read_bytes()
    return data, parse_header(path, data)


def damage_header(rng, path):
    data, header = parsed(path)
    entries_start = max((span.stop for span in header.key_spans.values()), default=0)
    return damage_bytes(rng, data, rng.choice([0, entries_start]), min(header.data_start, len(data)))


def damage_key(rng, path):
    """A well-formed file in which one key has another value."""
    data, header = parsed(path)
    key = rng.choice([key for key in header.metadata if not key.startswith("general.") or rng.random() < 0.2])
    old, span = header.metadata[key], header.key_spans[key]
    try:
        value = pack_value(damage_json(rng, old) if rng.random() < 0.7 else rng.choice(WILD))
    except (pw.PackweightError, ValueError):  # GGUF has no such value
        value = pack_value(rng.choice(WILD))
    # A further key keeps the tensors where they were, relative to the alignment.
    growth = len(value) - (span.stop - span.start) + len(pack_string("filler") + pack_value(""))
    filler = pack_string("filler") + pack_value(" " * (-growth % 32))
    keys = struct.pack("<Q", len(header.metadata) + 1) + filler + data[24 : span.start] + value
    return data[:16] + keys + data[span.stop :]


def written(path, data):
    path.unlink(missing_ok=True)  # the last case's tensors may still map it
    path.write_bytes(data)
    return path


def use_state(path):
    described = pw.read_metadata(path)["tensors"]
    for name, tensor in pw.load(path).items():
        assert tensor.shape == described[name]["shape"]
        use_weight(tensor)


def test_gguf_headers(tmp_path):
    files = sorted(path for path in FILES.glob("*.gguf") if "split" not in path.name)
    fuzz(400, lambda rng: use_state(written(tmp_path / "x.gguf", damage_header(rng, rng.choice(files)))))


def test_gguf_models(tmp_path):
    def case(rng):
        damage = damage_key if rng.random() < 0.8 else damage_header
        use_model(pw.from_pretrained(written(tmp_path / "x.gguf", damage(rng, rng.choice(GGUF_MODELS)))))

    fuzz(60, case)


def test_gguf_tokenizers(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0x61>", "▁", "a", "b", "ab", "▁ab"]
    keys = {"tokens": tokens, "scores": [-1.0] * 9, "token_type": [2, 3, 3, 6, 1, 1, 1, 1, 4], "merges": ["a b"]}
    keys |= {"pre": "gpt-2", "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, "add_bos_token": True}
    others = {"tokenizer.chat_template": "{{ messages }}", "test.context_length": 64}
    files = [
        write_gguf(tmp_path / kind, {f"tokenizer.ggml.{k}": v for k, v in (keys | {"model": kind}).items()} | others)
        for kind in ("gpt2", "llama", "t5")
    ]

    def case(rng):
        tokenizer = pw.load_tokenizer(written(tmp_path / "x.gguf", damage_key(rng, rng.choice(files))))
        tokenizer.decode(tokenizer.encode("ab a<s>b"))

    fuzz(200, case)


def test_importance_matrices(tmp_path):
    def case(rng):
        path = DATA / f"gguf/imatrix/mixtral.imatrix.{rng.choice(['gguf', 'dat'])}"
        data = damage_header(rng, path) if path.suffix == ".gguf" else damage_bytes(rng, path.read_bytes(), 0, 64)
        for values in read_importance(written(tmp_path / "x", data)).values():
            assert values.dim() == 2 and values.isfinite().all()

    fuzz(300, case)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    extended = tmp_path_factory.mktemp("extended")
    pw.save(pw.quantize_model(tiny_model("qwen3_moe"), "higgs4"), extended, extended=True)
    eight_bits = tmp_path_factory.mktemp("eight_bits")
    tensors = {"a.weight": torch.ones(8, 40).char(), "a.SCB": torch.ones(8), "a.weight_format": torch.tensor(0).byte()}
    write_folder(eight_bits, tensors, {"quant_method": "bitsandbytes", "load_in_8bit": True})
    blocks = {"a.weight_blocks": torch.ones(2, 8, 3, 16).byte(), "a.weight_scales": torch.full((2, 8, 3), 127).byte()}
    return {
        "mxfp4": write_folder(tmp_path_factory.mktemp("mxfp4"), blocks, {"quant_method": "mxfp4"}),
        **{folder.name: folder for folder in GOLDEN},
        "modelopt": modelopt_folder(tmp_path_factory.mktemp("modelopt")),
        "llm_int8": eight_bits,
        "own": DATA / "released/own_layout",
        "bitsandbytes": DATA / "bnb4/models/llama_nf4_nested",
        "chatglm": DATA / "chatglm/models/chatglm2_int4_mha",
        "exl2": DATA / "exl2/models/qwen3_moe",
        "higgs": DATA / "higgs/models/llama_b4_p2_fp16",
        "extended higgs": extended,
    }


def damage_folder(rng, source, target, share_of_configs, one_layer):
    config, tensors = json.loads((source / "config.json").read_text()), load_file(next(source.glob("*.safetensors")))
    packed = sorted(name for name, tensor in tensors.items() if not tensor.is_floating_point() or tensor.itemsize == 1)
    prefix = re.split(r"\.(weight|q_(?!proj)|qweight|qzeros|g_idx)", rng.choice(packed))[0]
    layer = sorted(name for name in tensors if name.startswith(prefix))
    tensors, name = {name: tensors[name] for name in layer} if one_layer else tensors, rng.choice(layer)
    if rng.random() < share_of_configs:
        settings = "quantization_config"
        if settings in config and rng.random() < (0.8 if one_layer else 0.1):
            config[settings] = damage_json(rng, config[settings])
        else:
            config = damage_json(rng, config)
    elif "quant_state" in name or f"{name}.rows.0" in tensors:
        state = damage_json(rng, json.loads(tensors[name].numpy().tobytes()))
        tensors[name] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    elif rng.random() < 0.1:
        del tensors[name]
    else:
        tensors[name] = damage_tensor(rng, tensors[name])
    shutil.rmtree(target)
    target.mkdir()
    (target / "config.json").write_text(json.dumps(config))
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize(
    "kind",
    [
        "bitsandbytes",
        "chatglm",
        "exl2",
        "higgs",
        "extended higgs",
        "own",
        "modelopt",
        "llm_int8",
        "mxfp4",
        *(each.name for each in GOLDEN),
    ],
)
def test_layers(kind, folders, tmp_path):
    fuzz(70, lambda rng: use_state(damage_folder(rng, folders[kind], tmp_path, 0.3, one_layer=True)))


def test_folder_models(folders, tmp_path):
    def case(rng):
        source = rng.choice(list(folders.values()))
        use_model(pw.from_pretrained(damage_folder(rng, source, tmp_path, 0.8, one_layer=False)))

    fuzz(60, case)


@pytest.mark.parametrize("container", ["safetensors", "zip", "pickle"])
def test_containers(container, tmp_path):
    state, path = {"a": torch.ones(3, 4), "b": torch.arange(5)}, tmp_path / "x"
    if container == "safetensors":
        save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=container == "zip")
    data = path.read_bytes()
    fuzz(150, lambda rng: use_state(written(path, damage_bytes(rng, data))))
