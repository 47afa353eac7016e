"""Folders of GPTQ, AWQ, compressed-tensors, FP8 and ModelOpt: the golden ones, and others made from the formulas."""

import json
import shutil

import torch
from folders import stored_tensors
from safetensors.torch import save_file
from support import DATA

MODELS = DATA / "integer/models"
GOLDEN = sorted(file.parent for file in MODELS.glob("*/config.json"))


def write_folder(folder, tensors, settings, config=None):
    config = (config or {}) | ({"quantization_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def taken_apart(name):
    """The tensors, the quantization settings and the rest of the config."""
    config = json.loads((MODELS / name / "config.json").read_text())
    return stored_tensors(MODELS / name), config.pop("quantization_config"), config


def modelopt_folder(folder, in_config=True):
    """The golden mix of NVFP4 and FP8 under ModelOpt's names."""
    stored, _, config = taken_apart("llama_ct_nvfp4_fp8_mixed")
    tensors, layers = {}, {}
    for key, tensor in stored.items():
        layer, _, field = key.rpartition(".")
        names = {
            "weight_packed": "weight",
            "weight_global_scale": "weight_scale_2",
            "input_global_scale": "input_scale",
        }
        tensors[f"{layer}.{names.get(field, field)}"] = 1 / tensor[0] if "global" in field else tensor
        if field == "weight_scale":
            layers[layer] = {"quant_algo": "NVFP4" if "mlp" in layer else "FP8_PER_CHANNEL_PER_TOKEN"}
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))
    expected = MODELS / "llama_ct_nvfp4_fp8_mixed.expected.safetensors"
    shutil.copy(expected, folder.with_suffix(".expected.safetensors"))
    return write_folder(folder, tensors, settings | {"quant_method": "modelopt"} if in_config else None, config)


def bit_strings(codes, bits, in_word=None):
    """int32 [rows, words], by way of Python's long integers. With `in_word`, no code crosses into the next word."""
    starts = [i // in_word * 32 + i % in_word * bits if in_word else i * bits for i in range(codes.shape[1])]
    size = -(-(starts[-1] + bits) // 32) * 4
    rows = [sum(code << start for code, start in zip(row, starts, strict=True)) for row in codes.tolist()]
    data = b"".join((row % 256**size).to_bytes(size, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)
