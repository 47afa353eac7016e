"""What follows the encoder in a sentence-transformers model, read from the files of its modules."""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from packweight.errors import PackweightError

Files = Mapping[str, bytes]

MODULES = "modules.json"
# Each mode with its flag in older files, in the order in which their results are joined.
FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}
# Settings that are not followed, with the value at which they change nothing.
_NEUTRAL: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "processing_kwargs": {},
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
    "use_residual": False,
    "module_input_name": "sentence_embedding",
}


@dataclass(frozen=True)
class Dense:
    path: str  # of its folder
    weight: Tensor
    bias: Tensor | None
    activation: str

    def __call__(self, vectors: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(vectors)
        return _ACTIVATIONS[self.activation](functional.linear(vectors, self.weight.to(vectors), bias))


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    steps: tuple[Dense | None, ...]  # None normalizes
    prompts: dict[str, str]
    default_prompt: str
    includes_prompt: bool
    lowercase: bool
    max_length: int | None
    dimensions: int | None  # that are kept

    def __call__(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Of the states [texts, tokens, width] of texts that are padded on the right."""
        vectors = torch.cat([_pooled(mode, states.float(), lengths) for mode in self.modes], dim=-1)
        for step in self.steps:
            vectors = step(vectors) if step else functional.normalize(vectors, dim=-1)
        return vectors[:, : self.dimensions]


def _pooled(mode: str, states: Tensor, lengths: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), lengths - 1]
    places = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    is_padding = places > lengths[:, None, None]
    if mode == "max":
        return states.masked_fill(is_padding, -torch.inf).amax(dim=1)
    weights = ~is_padding * (places if mode == "weightedmean" else 1)
    total = weights.sum(dim=1)
    sums = (states.masked_fill(is_padding, 0) * weights).sum(dim=1)
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def read_pooling(files: Files) -> Pooling:
    """Refuses, by name, a module or a setting that it would not follow."""
    try:
        return _read(files)
    except PackweightError:
        raise
    except Exception as error:  # the files may hold anything, and their readers raise errors of many kinds
        raise PackweightError(f"its sentence-transformers modules cannot be read ({error!r:.200})") from error


def _read(files: Files) -> Pooling:
    modules = [(_kind(module["type"]), module["path"]) for module in json.loads(files[MODULES])]
    kinds = [kind for kind, _ in modules if kind != "Dropout"]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0][1] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise PackweightError(
            f"its modules are {', '.join(kinds):.200}, and not a Transformer, a Pooling and any of Dense and Normalize"
        )
    name = next((name for name in sorted(files) if name.startswith("sentence_") and name.endswith("_config.json")), "")
    encoder, whole = _settings(files, name), _settings(files, "config_sentence_transformers.json")
    if "message" in encoder.get("modality_config", ()):
        raise PackweightError("its texts go through a chat template")
    pooling = json.loads(files[f"{dict(modules)['Pooling']}/config.json"])
    modes = pooling.get("pooling_mode") or [mode for mode, flag in FLAGS.items() if pooling.get(flag)] or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not set(modes) <= FLAGS.keys():
        raise PackweightError(f"its pooling mode {modes!r:.80} is unknown")
    prompts = {name: str(text or "") for name, text in (whole.get("prompts") or {}).items()}
    length, dimensions = encoder.get("max_seq_length"), whole.get("truncate_dim")
    steps = [(kind, path) for kind, path in modules if kind in ("Dense", "Normalize")]
    return Pooling(
        modes,
        tuple(_dense(files, path) if kind == "Dense" else None for kind, path in steps),
        prompts,
        default_prompt=prompts[whole["default_prompt_name"]] if whole.get("default_prompt_name") else "",
        includes_prompt=pooling.get("include_prompt", True),
        lowercase=bool(encoder.get("do_lower_case")),
        max_length=int(length) if length else None,
        dimensions=int(dimensions) if dimensions else None,
    )


def _kind(name: str) -> str:
    """A class of another package keeps its whole name, since it may do anything."""
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _settings(files: Files, name: str) -> dict[str, Any]:
    settings = json.loads(files.get(name, b"{}"))
    for key, neutral in _NEUTRAL.items():
        if settings.get(key) not in (None, neutral):
            raise PackweightError(f"{name} has {key}={settings[key]!r:.80}, which packweight does not follow")
    return settings


def _dense(files: Files, path: str) -> Dense:
    settings = _settings(files, f"{path}/config.json")
    function = settings.get("activation_function", "torch.nn.Tanh")
    if not function.startswith("torch.nn.") or (activation := function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise PackweightError(f"{path} has the unknown activation {function!r:.80}")
    if (data := files.get(f"{path}/model.safetensors")) is not None:
        state = safetensors.torch.load(data)
    else:
        state = torch.load(io.BytesIO(files[f"{path}/pytorch_model.bin"]), map_location="cpu", weights_only=True)
    if state["linear.weight"].shape != (settings["out_features"], settings["in_features"]):
        raise PackweightError(f"the weight of {path} does not have the size in its config.json")
    return Dense(path, state["linear.weight"], state.get("linear.bias"), activation)
