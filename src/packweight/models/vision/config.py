"""The config of a whole vision-language model, from its tower's header and its language model's config."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import transformers

from packweight.architectures.header import Header
from packweight.architectures.record import Values
from packweight.architectures.vision.record import Tower, shape_of
from packweight.errors import PackweightError
from packweight.models.gguf.language_config import recast

# A JSON object with what llama.cpp's keys cannot state.
OWN_KEY = "packweight.vision"

_NO_TOKEN = -1


def derive_config(header: Header, tower: Tower, text: Any, ids: Mapping[str, int], own: Values) -> Any:
    name, dim = tower.output
    if (width := shape_of(header, name)[dim]) != text.hidden_size:
        raise PackweightError(f"it gives features of {width} values, and the language model takes {text.hidden_size}")
    values = tower.read(header, text)
    stated = own.get("vision_config", {})
    values["vision_config"] |= {name: stated[name] for name in tower.own_settings if name in stated}
    inner = recast(text, tower.text_type) if tower.text_type else copy.deepcopy(text)
    inner.update(values.pop("text_config", {}))
    config = transformers.AutoConfig.for_model(
        tower.model_type, text_config=inner, tie_word_embeddings=text.tie_word_embeddings, **values, **ids
    )
    config.architectures = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__]
    return config


def token_ids(tower: Tower, vocabulary: Mapping[str, int], size: int) -> dict[str, int]:
    """The config's ids in a vocabulary of `size` tokens."""
    features = next(iter(tower.token_ids.values()))
    needed: Collection[str] = {features, *tower.tokens.values()} - {*tower.optional_tokens.values()}
    if missing := sorted(token for token in needed if token not in vocabulary):
        raise PackweightError(f"the language model has no token {missing[0]}, so it was not trained with this tower")
    known = {features: size, **vocabulary}  # the processor adds that one if it has to
    return {attribute: known.get(token, _NO_TOKEN) for attribute, token in tower.token_ids.items()}
