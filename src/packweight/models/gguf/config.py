"""A transformers config from the keys of a GGUF file, and those keys from a config."""

import json
import warnings
from dataclasses import replace
from typing import Any

import transformers

from packweight.architectures.matrices import EMBEDDING, HEAD
from packweight.architectures.record import Architecture, Facts, Values, layer_number
from packweight.architectures.table import ARCHITECTURES, QWEN3, architecture_names
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.configs import safe_settings
from packweight.models.gguf.vocabulary import token_id


def read_config(checkpoint: Checkpoint, given: Any = None) -> tuple[Any, Architecture | None]:
    """The config, and the entry that converts the file's tensors: None if they are named as in the model itself."""
    facts = Facts(checkpoint)
    converted = EMBEDDING in checkpoint.tensors
    try:
        entry = _listed_entry(facts) if converted else None
        if entry and given is None:
            return _derive(facts, entry), entry
        config = given or _embedded_config(checkpoint)
        if config is not None and converted:
            config = config.get_text_config() if entry and not config.is_encoder_decoder else config
            entry = entry or _unlisted_entry(facts, config)
            config.tie_word_embeddings = HEAD not in checkpoint.tensors
            config.architectures = [entry.model_class] if entry.model_class else config.architectures
    except Exception as error:  # a key may hold anything, and configs reject values with errors of many kinds
        raise PackweightError(
            f"{checkpoint.path}: its keys do not describe a {facts.architecture!r:.80} model: {error!s:.400}. "
            "Convert it again, or pass config="
        ) from error
    if config is None:
        raise PackweightError(_explain_unknown(facts))
    return config, entry


def _listed_entry(facts: Facts) -> Architecture | None:
    return next((e for e in reversed(ARCHITECTURES) if e.name == facts.architecture and e.when(facts)), None)


def _derive(facts: Facts, entry: Architecture) -> Any:
    values = dict(entry.defaults)
    for attribute, key in entry.keys.items():
        values[attribute] = facts.get(key, values[attribute]) if attribute in values else facts.get(key)
        if key == "block_count":
            values[attribute] = _check_layers(facts, values[attribute] - facts.get("nextn_predict_layers", 0))
    for rule in entry.rules:
        values |= rule.read(facts, values)
    if not 0 <= facts.get("expert_used_count", 0) <= facts.get("expert_count", 0):
        raise PackweightError("it uses more experts than it has")
    if facts.get("attention.causal", True) is False:
        values |= {"use_bidirectional_attention": True} if "gemma" in entry.model_type else {"is_causal": False}
    values["vocab_size"] = size = facts.tensors[EMBEDDING].shape[0]
    values["tie_word_embeddings"] = HEAD not in facts.tensors
    for attribute, role in (("bos_token_id", "bos"), ("eos_token_id", "eos"), ("pad_token_id", "padding")):
        values[attribute] = token_id(facts.checkpoint.metadata, role, size)
    # Configs move this into rope_parameters, where it already is.
    values.pop("partial_rotary_factor", None)
    config = transformers.AutoConfig.for_model(entry.model_type, **values)
    config.architectures = [entry.model_class] if entry.model_class else None
    return config


def _check_layers(facts: Facts, layers: int) -> int:
    """Building a model takes time and memory for each layer, so the count must be backed by tensors."""
    stored = len({layer_number(name) for name in facts.tensors} - {None})
    if not 0 < layers <= stored:
        raise PackweightError(f"it declares {layers} layers and has tensors for {stored}")
    return layers


def _embedded_config(checkpoint: Checkpoint) -> Any:
    text = checkpoint.metadata.get("config")
    values = safe_settings(json.loads(text), len(checkpoint.tensors)) if isinstance(text, str) else None
    if not isinstance(values, dict) or "model_type" not in values:
        return None
    for attribute in ("num_hidden_layers", "num_layers", "n_layer"):
        if values.get(attribute):
            _check_layers(Facts(checkpoint), values[attribute])
    return transformers.AutoConfig.for_model(**values)


def _unlisted_entry(facts: Facts, config: Any) -> Architecture:
    """The entry of the config's model type, or else one that only renames."""
    if entry := _entry_of(config):
        return entry
    import gguf

    warnings.warn(
        f"{facts.checkpoint.path}: neither {facts.architecture!r} nor {config.model_type!r} is a listed architecture, "
        "so tensors are renamed and their values are taken as they are. If llama.cpp permutes Q and K for this "
        'model, the results will be wrong: use packweight.register_architecture(..., like="llama")',
        stacklevel=2,
    )
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known.get(facts.architecture, gguf.MODEL_ARCH.QWEN3), config.num_hidden_layers)
    tensors: dict[str, Any] = {}
    for name in build_skeleton(config).state_dict():
        if (stored := names.get_name(name, try_suffixes=(".weight", ".bias"))) in facts.tensors:
            number = f".{layer_number(name)}."
            tensors[name.replace(number, ".{}.", 1)] = str(stored).replace(number, ".{}.", 1)
    return replace(QWEN3, name=facts.architecture, model_type=config.model_type, tensors=tensors)


def _entry_of(config: Any) -> Architecture | None:
    return next((entry for entry in ARCHITECTURES if entry.model_type == config.model_type), None)


def _explain_unknown(facts: Facts) -> str:
    path, name = facts.checkpoint.path, facts.architecture
    if name and any(entry.name == name for entry in ARCHITECTURES):
        return f"{path} has no {EMBEDDING}, so it is not a whole {name} model; packweight.load gives its tensors"
    return (
        f"{path} {f'has the unknown architecture {name!r:.80}' if name else 'names no architecture'}. For a "
        "transformers model, pass config= or add an entry with packweight.register_architecture; for any other, "
        f"build the module and call packweight.load_into. The listed architectures are: {architecture_names()}"
    )


def entry_for(config: Any) -> Architecture:
    entry = _entry_of(config)
    if entry is None:
        raise PackweightError(
            f"the model type {config.model_type!r} has no GGUF architecture; add one with "
            f"packweight.register_architecture. The listed architectures are: {architecture_names()}"
        )
    return entry


def export_metadata(config: Any) -> tuple[Values, Values]:
    """The keys that state `config`, under their full names, and the tensors that it gives rise to (RoPE divisors)."""
    entry = entry_for(config)
    stated = {key: getattr(config, attribute) for attribute, key in entry.keys.items()}
    for attribute, default in entry.defaults.items():
        value, key = getattr(config, attribute, default), entry.keys.get(attribute)
        if value != default and (key is None or value is None):
            raise PackweightError(f"a {entry.name} GGUF file cannot state {attribute}={value!r}; save to a folder")
        if key and value is not None:
            stated[key] = float(value)  # the optional keys are all multipliers, and llama.cpp refuses an integer
    stated["vocab_size"] = config.vocab_size
    for rule in entry.rules:
        stated |= rule.write(config)
    tensors = {name: stated.pop(name) for name in list(stated) if name.endswith(".weight")}
    keys = {f"{entry.name}.{key}": value for key, value in stated.items() if value is not None}
    return {"general.architecture": entry.name, **keys}, tensors
