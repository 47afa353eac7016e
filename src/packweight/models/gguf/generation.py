"""A model's generation settings, to and from the keys of a GGUF file: llama.cpp's, and ours for the rest."""

import json
import math
import warnings
from typing import Any

import numpy as np
from transformers import GenerationConfig

from packweight.architectures.record import Values
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.gguf.overrides import Overrides, as_read
from packweight.models.gguf.stop_tokens import stop_token_keys, stop_tokens
from packweight.models.gguf.tokenizer import OUR_KEY as TOKENIZER_KEY
from packweight.models.gguf.vocabulary import PREFIX, list_of, token_id, tokenizer_kind
from packweight.models.sampling_defaults import generation_config

OUR_KEY = "packweight.generation_config"

_SUPPRESSED = PREFIX + "suppress_tokens"
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_UNSAVED = ("transformers_version", "compile_config")  # as in generation_config.json


def read_generation_config(checkpoint: Checkpoint, config: Any) -> GenerationConfig:
    try:
        return _read(checkpoint.metadata, config)
    except (PackweightError, ValueError, TypeError, AttributeError) as error:
        raise PackweightError(
            f"{checkpoint.path}: its generation settings cannot be read: {error!s:.300}. Convert it again"
        ) from error


def with_generation_config(keys: Values, generation: GenerationConfig | None, config: Any) -> Values:
    """A file's `keys`, the tokenizer's among them, changed so that they state `generation` and no earlier one."""
    wanted, size = _settings(generation or GenerationConfig.from_model_config(config)), _vocabulary_size(config)
    metadata = as_read({key: value for key, value in keys.items() if key.startswith(("tokenizer.", "general."))})
    stops = _ids(wanted.get("eos_token_id"), size)
    changes = stop_token_keys(metadata, stops, size)
    changes[_SUPPRESSED] = _ids(wanted.get("suppress_tokens"), size) or None
    for name, key in _SAMPLING.items():
        value: Any = wanted.get(name)
        changes[key] = (np.int32 if name == "top_k" else np.float32)(value) if _is_number(value) else None
    if TOKENIZER_KEY in keys:
        changes[TOKENIZER_KEY] = _tokenizer_unchanged(as_read({TOKENIZER_KEY: keys[TOKENIZER_KEY]}), changes)
    metadata = as_read(_changed(metadata, changes))
    stated = _stated(metadata, size)
    values = {name: wanted.get(name) for name in wanted | stated if wanted.get(name) != stated.get(name)}
    changes[OUR_KEY] = metadata[OUR_KEY] = Overrides(_relevant_keys(metadata), values).to_json()
    try:
        read = _settings(_read(metadata, config))
    except (ValueError, TypeError, AttributeError) as error:
        raise PackweightError(f"the model's generation config is not valid: {error}") from error
    if lost := [name for name in wanted | read if read.get(name) != wanted.get(name)]:
        raise PackweightError(f"GGUF cannot hold the generation setting {lost[0]}; unset it, and pass it to generate")
    if tokenizer_kind(metadata) != "none" and (missed := sorted({*stops} - {*stop_tokens(metadata, size)})):
        warnings.warn(
            f"llama.cpp has no key left for the stop tokens {missed}, and will generate past them unless it is given "
            "their texts; packweight stops at them",
            stacklevel=2,
        )
    return _changed(keys, changes)


def _read(metadata: Values, config: Any) -> GenerationConfig:
    size = _vocabulary_size(config)
    settings = _stated(metadata, size)
    if OUR_KEY in metadata:
        others = {key: value for key, value in metadata.items() if key not in _relevant_keys({key: value})}
        ours = Overrides.read(metadata, OUR_KEY)
        settings |= ours.still_valid(_relevant_keys(metadata), lambda keys: _stated(others | keys, size))
    else:
        settings = _settings(GenerationConfig.from_model_config(config)) | settings
        if "eos_token_id" in settings:
            settings.setdefault("pad_token_id", np.ravel(settings["eos_token_id"]).tolist()[0])
    return generation_config({name: value for name, value in settings.items() if value is not None})


def _stated(metadata: Values, size: int) -> Values:
    """The settings that llama.cpp's keys give. They say how to sample, but not whether to."""
    stops = stop_tokens(metadata, size)
    settings: Values = {
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "bos_token_id": token_id(metadata, "bos", size),
        "pad_token_id": token_id(metadata, "padding", size),
        "suppress_tokens": _ids(list_of(metadata, "suppress_tokens", int), size) or None,
    }
    for name, key in _SAMPLING.items():
        if _is_number(value := metadata.get(key, "")):
            # The shortest decimal that gives the float32 is what its author wrote.
            settings[name] = max(int(value), 0) if name == "top_k" else float(str(np.float32(value)))
    if settings.get("temperature", 1) <= 0:  # llama.cpp's way to ask for the likeliest token
        settings |= {"temperature": None, "top_k": 1}
    if settings.get("repetition_penalty", 1) <= 0:
        del settings["repetition_penalty"]
    return {name: value for name, value in settings.items() if value is not None}


def _relevant_keys(metadata: Values) -> Values:
    def is_relevant(key: str) -> bool:
        return key in (_SUPPRESSED, *_SAMPLING.values()) or (key.startswith(PREFIX) and key.endswith("_token_id"))

    return {key: value for key, value in metadata.items() if is_relevant(key)}


def _tokenizer_unchanged(metadata: Values, changes: Values) -> str:
    """Our tokenizer key, told that these changes are not someone's edits to the tokenizer."""
    ours = Overrides.read(metadata, TOKENIZER_KEY)
    ids = {key: value for key, value in changes.items() if key.endswith("_token_id")}
    if ids.get(PREFIX + "eos_token_id") is not None:
        ours.values.setdefault("eos_token", None)
    return Overrides(_changed(ours.keys, ids), ours.values).to_json()


def _settings(generation: GenerationConfig) -> Values:
    """Those that are set, as JSON holds them."""
    settings = {name: value for name, value in generation.to_diff_dict().items() if value is not None}
    if isinstance(biases := settings.get("sequence_bias"), dict):  # JSON has no tuples for keys
        settings["sequence_bias"] = list(biases.items())

    def plain(value: Any) -> Any:
        if method := getattr(value, "to_dict", None) or getattr(value, "tolist", None):
            return method()
        raise PackweightError(
            f"GGUF cannot hold the generation setting {value!r:.80}; unset it, and pass it to generate"
        )

    kept = {name: value for name, value in settings.items() if name[0] != "_" and name not in _UNSAVED}
    return json.loads(json.dumps(kept, default=plain))


def _changed(keys: Values, changes: Values) -> Values:
    return {key: value for key, value in (keys | changes).items() if value is not None}


def _vocabulary_size(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", None) or 0


def _ids(value: Any, size: int) -> list[int]:
    return [n for n in (value if isinstance(value, list) else [value]) if type(n) is int and 0 <= n < size]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and abs(value) < 2**31
