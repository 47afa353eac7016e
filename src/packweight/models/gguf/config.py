"""A transformers config from the keys of a GGUF file, and those keys from a config."""

import json
import warnings
from dataclasses import replace
from typing import Any

import transformers

from packweight.architectures import ollama
from packweight.architectures.header import Header
from packweight.architectures.matrices import EMBEDDING, HEAD
from packweight.architectures.record import Architecture, Values, layer_number
from packweight.architectures.records.qwen import QWEN3
from packweight.architectures.rope import read_sections
from packweight.architectures.table import ARCHITECTURES, architecture_names, entry_of_config
from packweight.architectures.table import entry_for as entry_for
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.configs import safe_settings
from packweight.models.gguf.read_back import plan_header
from packweight.models.gguf.settings import OWN_KEY, check_layers, derive_config, listed_entry


def read_config(checkpoint: Checkpoint, given: Any = None) -> tuple[Any, Architecture | None]:
    """The config, and the entry that converts the file's tensors: None if they are named as in the model itself."""
    header, metadata = _header_of(checkpoint), checkpoint.metadata
    converted, entry, config = EMBEDDING in checkpoint.tensors, None, given
    try:
        if converted:
            # An entry that was registered under one of Ollama's names comes first.
            if header.architecture not in ollama.ARCHITECTURE_NAMES or not listed_entry(header):
                header = ollama.translate(header, metadata)
            own = json.loads(metadata.get(OWN_KEY, "{}")) if given is None else {}
            entry = listed_entry(header, own.get("model_type"))
        if entry and given is None:
            config = derive_config(header, entry, own, metadata)
        elif (config := given or _embedded_config(checkpoint, header)) is not None and converted:
            config = config.get_text_config() if entry and not config.is_encoder_decoder else config
            entry = entry or _unlisted_entry(checkpoint, header, config)
            _follow_layout(config, header, entry)
        if entry and (drafts := header.get("nextn_predict_layers", 0)):
            config.num_nextn_predict_layers = drafts
    except Exception as error:  # a key may hold anything, and configs reject values with errors of many kinds
        raise PackweightError(
            f"{checkpoint.path}: its keys do not describe a {header.architecture!r:.80} model: {error!s:.400}. "
            "Convert it again, or pass config="
        ) from error
    if config is None:
        raise PackweightError(_explain_unknown(checkpoint, header.architecture))
    return config, entry


def _header_of(checkpoint: Checkpoint) -> Header:
    names, architecture = list(checkpoint.metadata), str(checkpoint.metadata.get("general.architecture", ""))
    prefix = f"{architecture}."
    keys = {name.removeprefix(prefix): checkpoint.metadata[name] for name in names if name.startswith(prefix)}
    own = names[: names.index("general.type")] if "general.type" in names else []
    shapes = {name: info.shape for name, info in checkpoint.tensors.items()}
    return Header(architecture, keys, shapes, checkpoint.read, frozenset(name.removeprefix(prefix) for name in own))


def _follow_layout(config: Any, header: Header, entry: Architecture) -> None:
    """Gives a config from elsewhere the settings that say how this file's tensors are stored."""
    config.tie_word_embeddings = HEAD not in header.shapes
    config.architectures = [entry.model_class] if entry.model_class else config.architectures
    entry.drop_multipliers(config)
    if entry.model_type == "bert":
        config.has_pooler = "cls.weight" in header.shapes
    if entry.name == "glm4":
        config.rope_parameters.pop("mrope_section", None)
        config.rope_parameters |= read_sections(header)


def _embedded_config(checkpoint: Checkpoint, header: Header) -> Any:
    text = checkpoint.metadata.get("config")
    values = safe_settings(json.loads(text), len(checkpoint.tensors)) if isinstance(text, str) else None
    if not isinstance(values, dict) or "model_type" not in values:
        return None
    for attribute in ("num_hidden_layers", "num_layers", "n_layer"):
        if values.get(attribute):
            check_layers(header, values[attribute])
    return transformers.AutoConfig.for_model(**values)


def _unlisted_entry(checkpoint: Checkpoint, header: Header, config: Any) -> Architecture:
    """The entry of the config's model type, or else one that only renames."""
    if entry := entry_of_config(config):
        return entry
    import gguf

    warnings.warn(
        f"{checkpoint.path}: neither {header.architecture!r} nor {config.model_type!r} is a listed architecture, "
        "so tensors are renamed and their values are taken as they are. If llama.cpp permutes Q and K for this "
        'model, the results will be wrong: use packweight.register_architecture(..., like="llama")',
        stacklevel=2,
    )
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known.get(header.architecture, gguf.MODEL_ARCH.QWEN3), config.num_hidden_layers)
    tensors: dict[str, Any] = {}
    for name in build_skeleton(config).state_dict():
        if (stored := names.get_name(name, try_suffixes=(".weight", ".bias"))) in header.shapes:
            number = f".{layer_number(name)}."
            tensors[name.replace(number, ".{}.", 1)] = str(stored).replace(number, ".{}.", 1)
    return replace(QWEN3, name=header.architecture, model_type=config.model_type, tensors=tensors)


def _explain_unknown(checkpoint: Checkpoint, name: str) -> str:
    path = checkpoint.path
    if name and any(entry.name == name for entry in ARCHITECTURES):
        return f"{path} has no {EMBEDDING}, so it is not a whole {name} model; packweight.load gives its tensors"
    return (
        f"{path} {f'has the unknown architecture {name!r:.80}' if name else 'names no architecture'}. For a "
        "transformers model, pass config= or add an entry with packweight.register_architecture; for any other, "
        f"build the module and call packweight.load_into. The listed architectures are: {architecture_names()}"
    )


def export_metadata(config: Any) -> tuple[Values, Values]:
    """The keys that state `config`, under their full names, and the tensors that it gives rise to (RoPE divisors).

    Refuses a config for which the file would compute something else, here or in llama.cpp.
    """
    entry = entry_for(config)
    stated, own, tensors = plan_header(config, entry)
    keys = {f"{entry.name}.{key}": value for key, value in stated.items()}
    return {"general.architecture": entry.name, **keys, **({OWN_KEY: json.dumps(own)} if own else {})}, tensors
