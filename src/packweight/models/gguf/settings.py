"""A config from a GGUF header and the keys from a config, by the architecture's record."""

from typing import Any

import transformers

from packweight.architectures.header import Header
from packweight.architectures.llama_cpp import loader_of
from packweight.architectures.matrices import EMBEDDING, HEAD
from packweight.architectures.record import Architecture, Values, layer_number
from packweight.architectures.sizes import head_size
from packweight.architectures.table import ARCHITECTURES
from packweight.errors import PackweightError
from packweight.models.gguf.vocabulary import token_id

# A JSON object with what llama.cpp's keys cannot state: the model type, and these fields.
OWN_KEY = "packweight.config"
WINDOW_FIELDS = ("max_position_embeddings", "sliding_window", "use_sliding_window", "layer_types")

_TOKEN_ROLES = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_BIDIRECTIONAL = {"gemma3_text": True, "gemma4_text": "all"}


def listed_entry(header: Header, model_type: str | None = None) -> Architecture | None:
    """The record that reads this header, or that of `model_type` if it is stored under the same name."""
    entries = [entry for entry in ARCHITECTURES if entry.name == header.architecture]
    usual = next((entry for entry in reversed(entries) if entry.when(header)), None)
    if usual and usual.model_type == model_type:
        return usual
    return next((entry for entry in entries if entry.model_type == model_type), usual)


def derive_config(header: Header, entry: Architecture, own: Values, metadata: Values | None = None) -> Any:
    """`own` is the object under OWN_KEY. `metadata` has the file's special tokens."""
    values = dict(entry.defaults)
    for attribute, key in entry.keys.items():
        value = header.get(key, values[attribute]) if attribute in values else header.get(key)
        if key == "block_count":
            value = check_layers(header, header.layers)
        # To llama.cpp, a multiplier or a limit of 0 is none.
        values[attribute] = value or entry.defaults.get(attribute, value)
    for rule in entry.rules:
        values |= rule.read(header, values)
    _check_settings(header, values)
    if header.get("attention.causal", True) is False:
        named = _BIDIRECTIONAL.get(entry.model_type)
        values |= {"use_bidirectional_attention": named} if named else {"is_causal": False}
    values["vocab_size"] = size = header.shapes[EMBEDDING][0]
    values |= {attribute: token_id(metadata or {}, role, size) for attribute, role in _TOKEN_ROLES.items()}
    values["tie_word_embeddings"] = HEAD not in header.shapes
    # Configs move this into rope_parameters, where it already is.
    values.pop("partial_rotary_factor", None)
    config = transformers.AutoConfig.for_model(entry.model_type, **values)
    config.tie_word_embeddings = HEAD not in header.shapes  # T5's constructor always ties
    config.architectures = [entry.model_class] if entry.model_class else None
    _set_window(config, own)
    return config


def check_layers(header: Header, layers: int) -> int:
    """Building a model takes time and memory for each layer, so the count must be backed by tensors."""
    stored = len({layer_number(name) for name in header.shapes} - {None})
    if not 0 < layers <= stored:
        raise PackweightError(f"it declares {layers} layers and has tensors for {stored}")
    return layers


def _check_settings(header: Header, values: Values) -> None:
    if not 0 <= header.get("expert_used_count", 0) <= header.get("expert_count", 0):
        raise PackweightError("it uses more experts than it has")
    if header.get("expert_group_count", 0) and "n_group" not in values:
        header.require("expert_group_count", 1)
    # Our first files stated a partial_rotary_factor even if the model ignored it.
    if not loader_of(header.architecture).rotates_part and "rope.dimension_count" not in header.own_keys:
        rotated, size = header.get("rope.dimension_count", values["head_dim"]), values["head_dim"]
        if rotated != size:
            raise PackweightError(f"rope.dimension_count is {rotated}, but the config asks for RoPE on all {size}")


def _set_window(config: Any, own: Values) -> None:
    """Not through the constructor, which derives some of these fields from others."""
    for name in own.keys() & WINDOW_FIELDS:
        value = own[name]
        if name == "layer_types":
            valid = isinstance(value, list) and len(value) == config.num_hidden_layers
            valid = valid and set(value) <= {"sliding_attention", "full_attention"}
        else:
            valid = isinstance(value, bool) if name == "use_sliding_window" else type(value) is int and value > 0
        if not valid:
            raise PackweightError(f"{OWN_KEY} has {name}={value!r:.80}")
        setattr(config, name, value)


def state_config(config: Any, entry: Architecture) -> Values:
    """The keys, without the architecture's name, and tensors under names that end in ".weight"."""
    stated = {key: getattr(config, attribute) for attribute, key in entry.keys.items()}
    for attribute, key in entry.keys.items():
        if attribute in entry.defaults and stated[key] is not None:
            stated[key] = float(stated[key])  # the optional keys are all multipliers, and llama.cpp refuses an integer
    stated["vocab_size"] = config.vocab_size
    for rule in entry.rules:
        stated |= rule.write(config)
    if not loader_of(entry.name).rotates_part:
        stated["rope.dimension_count"] = head_size(config)
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        stated["attention.causal"] = False
    return {key: value for key, value in stated.items() if value is not None}
