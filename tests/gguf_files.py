"""Writes and reads GGUF files for tests with the `gguf` package, which shares no code with ours."""

import gguf
import numpy as np
import torch
from support import DATA

import packweight as pw

FILES = DATA / "gguf" / "files"
MODELS = DATA / "gguf" / "models"
CONVERTED = DATA / "gguf" / "converted"


def write_gguf(path, keys, tensors=None, unsigned=False):
    """A tensor is an array, or (bytes of its rows, type name). llama.cpp wants whole numbers `unsigned`."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", "test"))
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if unsigned and type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    """The keys and tensors, as write_gguf takes them."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {t.name: (t.data, t.tensor_type.name) if t.data.dtype == np.uint8 else t.data for t in reader.tensors}
    return keys, tensors


def edited(source, path, keys=(), tensors=(), architecture=None, renamed=()):
    """`keys` lack the architecture's name, and None removes one. `renamed` replaces parts of tensor names."""
    old_keys, old_tensors = read_gguf(source)
    old = old_keys["general.architecture"]
    new = architecture or old
    stated = {key.replace(f"{old}.", f"{new}."): value for key, value in old_keys.items()}
    stated |= {"general.architecture": new} | {
        key if "packweight" in key else f"{new}.{key}": v for key, v in dict(keys).items()
    }
    for part, other in dict(renamed).items():
        old_tensors = {name.replace(part, other): tensor for name, tensor in old_tensors.items()}
    return write_gguf(path, {k: v for k, v in stated.items() if v is not None}, old_tensors | dict(tensors))


def dense(tensor):
    return gguf.dequantize(tensor[0], gguf.GGMLQuantizationType[tensor[1]]) if isinstance(tensor, tuple) else tensor


def quantized(values, kind):
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind]), kind


def write_q8_0(path, state):
    """Writes `state` in Q8_0 wherever rows allow, and returns the values that the file holds."""
    keys = {f"comfy.gguf.orig_shape.{name}": list(tensor.shape) for name, tensor in state.items() if tensor.dim() > 2}
    rows = {name: (tensor.flatten(1) if tensor.dim() > 2 else tensor).numpy() for name, tensor in state.items()}
    tensors = {name: values if values.shape[-1] % 32 else quantized(values, "Q8_0") for name, values in rows.items()}
    write_gguf(path, keys, tensors)
    return {name: torch.tensor(dense(tensor)).reshape(state[name].shape) for name, tensor in tensors.items()}


def as_dense(tensor):
    return tensor.dequantize(torch.float32) if isinstance(tensor, pw.PackedTensor) else tensor.float()


def contents(path):
    """What the gguf package finds: every key with its types, and every tensor's type and bytes."""
    reader = gguf.GGUFReader(path)
    keys = {name: (field.types, field.contents()) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    return keys, {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors}
