"""The architectures that GGUF files are read as and written from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packweight.architectures.record import Architecture
from packweight.architectures.records import (
    cohere,
    deepseek,
    embedders,
    falcon,
    gemma,
    glm,
    gpt,
    granite,
    lfm,
    llama,
    nemotron,
    olmo,
    others,
    phi,
    qwen,
    qwen_vl,
    t5,
)
from packweight.architectures.records.common import variant
from packweight.errors import PackweightError

ARCHITECTURES: list[Architecture] = [
    *llama.RECORDS,
    *granite.RECORDS,
    *olmo.RECORDS,
    *qwen_vl.RECORDS,
    *qwen.RECORDS,
    *gemma.RECORDS,
    *phi.RECORDS,
    *glm.RECORDS,
    *gpt.RECORDS,
    *deepseek.RECORDS,
    *lfm.RECORDS,
    *nemotron.RECORDS,
    *falcon.RECORDS,
    *cohere.RECORDS,
    *others.RECORDS,
    *t5.RECORDS,
    *embedders.RECORDS,
]


def architecture_names() -> str:
    return ", ".join(sorted({entry.name for entry in ARCHITECTURES}))


def entry_of_config(config: Any) -> Architecture | None:
    """That of the class which the config names comes first."""
    listed = [entry for entry in ARCHITECTURES if entry.model_type == config.model_type and entry.writes(config)]
    named = [entry for entry in listed if entry.model_class in (config.architectures or ())]
    return next(iter(named or listed), None)


def entry_for(config: Any) -> Architecture:
    """The record by which this config's model is written."""
    entry = entry_of_config(config)
    if entry is None:
        raise PackweightError(
            f"the model type {config.model_type!r} has no GGUF architecture; add one with "
            f"packweight.register_architecture. The listed architectures are: {architecture_names()}"
        )
    return entry


def register_architecture(
    name: str,
    model_type: str,
    *,
    like: str,
    tensors: Mapping[str, str | None] | None = None,
    keys: Mapping[str, str | None] | None = None,
) -> None:
    """Reads GGUF files whose `general.architecture` is `name` as the transformers `model_type`.

    Args:
        name: The file's `general.architecture`.
        model_type: transformers' name for it.
        like: The listed architecture that is converted alike: "llama" where llama.cpp permutes the rows of Q and K,
            and "qwen3" where it does not.
        tensors: Further module names, with their GGUF names. None removes a line.
        keys: Further config attributes, as in `{"norm_eps": "attention.layer_norm_epsilon"}`. None removes a line.

    Example:
        >>> keys = {"rms_norm_eps": None, "layer_norm_eps": "attention.layer_norm_epsilon"}
        >>> pw.register_architecture("stablelm", "stablelm", like="qwen3", keys=keys)
    """
    if not isinstance(name, str) or not isinstance(model_type, str):
        raise PackweightError(f"an architecture's name and model_type are strings, not {name!r} and {model_type!r}")
    if not all(isinstance(table, Mapping) for table in (tensors or {}, keys or {})):
        raise PackweightError("tensors= and keys= are dicts from the model's names to the file's")
    base = next((entry for entry in ARCHITECTURES if entry.name == like), None)
    if base is None:
        raise PackweightError(f"like={like!r} is not a listed architecture; they are: {architecture_names()}")
    entry = variant(base, name, model_type, tensors=tensors or {}, keys=keys or {})
    # The activation is the new model type's own.
    defaults = {attribute: value for attribute, value in base.defaults.items() if attribute != "hidden_act"}
    ARCHITECTURES.append(replace(entry, defaults=defaults))
