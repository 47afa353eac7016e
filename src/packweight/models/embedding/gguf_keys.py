"""The files of a sentence-transformers model's modules, to and from a GGUF file.

llama.cpp has a key for the pooling mode, and tensors for EmbeddingGemma's two dense layers. Our key has the rest.
"""

import base64
import json
import re
import warnings
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from packweight.architectures.matrices import DENSE_LAYERS
from packweight.architectures.record import Values
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder.companions import module_names
from packweight.errors import PackweightError
from packweight.models.embedding.pooling import FLAGS, MODULES, Files, Pooling, read_pooling
from packweight.models.gguf.overrides import Overrides, as_read
from packweight.tensor import PackedTensor

OUR_KEY = "packweight.sentence_transformers"

_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_HAS_DENSE_LAYERS = "gemma-embedding"
_DENSE_FOLDERS = dict(zip(DENSE_LAYERS, ("2_Dense", "3_Dense"), strict=True))
_WEIGHTS = re.compile(r"(.*)/(model\.safetensors|pytorch_model\.bin)")


def read_modules(checkpoint: Checkpoint, config: Any) -> dict[str, bytes]:
    """Nothing if the file states no pooling."""
    metadata = checkpoint.metadata
    stated = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    mode = next((mode for mode, number in _TYPES.items() if number == stated), None)
    if mode is None and OUR_KEY not in metadata:
        return {}
    weights = {name: _floats(checkpoint.read(name)) for name in DENSE_LAYERS if name in checkpoint.tensors}
    try:
        ours = Overrides.read(metadata, OUR_KEY) if OUR_KEY in metadata else None
        if ours and ours.keys.get("pooling_type") == stated:  # otherwise someone has edited llama.cpp's key
            names = module_names(ours.values)
            files = {name: _as_bytes(name, ours.values[name]) for name in names}
        else:
            files = _usual_modules(mode, config, weights) if mode else {}
    except (PackweightError, ValueError, TypeError, AttributeError) as error:
        raise PackweightError(f"{checkpoint.path}: its pooling cannot be read: {error!s:.300}") from error
    for name, weight in weights.items():
        files[f"{_DENSE_FOLDERS[name]}/model.safetensors"] = safetensors.torch.save({"linear.weight": weight})
    return files


def _floats(tensor: Tensor) -> Tensor:
    return tensor.dequantize(torch.float32) if isinstance(tensor, PackedTensor) else tensor.clone()


def _as_bytes(name: str, text: str) -> bytes:
    return base64.b64decode(text) if _WEIGHTS.fullmatch(name) else text.encode()


def _usual_modules(mode: str, config: Any, weights: dict[str, Tensor]) -> dict[str, bytes]:
    """What llama.cpp's programs compute. They normalize unless they are told not to."""
    width = config.get_text_config().hidden_size
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    files: Values = {
        "1_Pooling/config.json": {"word_embedding_dimension": width} | {f: m == mode for m, f in FLAGS.items()}
    }
    for name, weight in weights.items():
        modules[_DENSE_FOLDERS[name]] = "Dense"
        rows, columns = weight.shape
        if columns != width:
            raise PackweightError(f"{name} takes {columns} values, and gets {width}")
        files[f"{_DENSE_FOLDERS[name]}/config.json"] = {
            "in_features": columns,
            "out_features": (width := rows),
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
    modules[f"{len(modules)}_Normalize"] = "Normalize"
    files[MODULES] = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(modules.items())
    ]
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}


def export_modules(files: Files, architecture: str, in_llama_form: bool) -> tuple[Values, dict[str, Tensor]]:
    """The keys and the tensors. llama.cpp is told how to pool only if it would give the same vectors."""
    if MODULES not in files:
        return {}, {}
    keys: Values = {}
    tensors: dict[str, Tensor] = {}
    try:
        if in_llama_form:
            keys, tensors = _for_llama_cpp(read_pooling(files), architecture)
    except PackweightError as error:
        warnings.warn(
            f"llama.cpp will give only the states of tokens with this file, and not this model's sentence embeddings, "
            f"because {error}. The file keeps the modules for packweight",
            stacklevel=2,
        )
    texts = {}
    for name in module_names(files):
        if not _WEIGHTS.fullmatch(name):
            texts[name] = files[name].decode(errors="replace")
        elif not tensors:
            texts[name] = base64.b64encode(files[name]).decode()
    ours = Overrides({"pooling_type": keys.get("pooling_type")}, texts)
    return {f"{architecture}.{key}": value for key, value in keys.items()} | {OUR_KEY: ours.to_json()}, tensors


def loaded_dense_layers(files: Files, keys: Values) -> dict[str, Tensor]:
    """Of a model from a GGUF file, whose `keys` stay as they are: the layers that were tensors in it."""
    in_key = Overrides.read(as_read({OUR_KEY: keys[OUR_KEY]}), OUR_KEY).values if OUR_KEY in keys else {}
    paths = {name: f"{folder}/model.safetensors" for name, folder in _DENSE_FOLDERS.items()}
    return {
        name: safetensors.torch.load(files[path])["linear.weight"]
        for name, path in paths.items()
        if path in files and path not in in_key
    }


def _for_llama_cpp(pooling: Pooling, architecture: str) -> tuple[Values, dict[str, Tensor]]:
    if len(pooling.modes) > 1 or pooling.modes[0] not in _TYPES:
        raise PackweightError(f"it cannot pool by {' and '.join(pooling.modes)}")
    if pooling.lowercase:
        raise PackweightError("it has no do_lower_case")
    keys: Values = {"pooling_type": _TYPES[pooling.modes[0]]}
    layers = [step for step in pooling.steps if step]
    if not layers:
        return keys, {}
    is_plain = all(layer.bias is None and layer.activation == "Identity" for layer in layers)
    is_first = [step and step.path for step in pooling.steps[: len(layers)]] == list(_DENSE_FOLDERS.values())
    keeps_width = layers[0].weight.shape[1] == layers[-1].weight.shape[0]
    if not (architecture == _HAS_DENSE_LAYERS and is_plain and is_first and keeps_width):
        raise PackweightError("it has no Dense modules but EmbeddingGemma's two")
    tensors = {name: layer.weight for name, layer in zip(DENSE_LAYERS, layers, strict=True)}
    for name, weight in tensors.items():
        stem = name.removesuffix(".weight")
        keys[f"{stem}_feat_out"], keys[f"{stem}_feat_in"] = weight.shape
    return keys, tensors
