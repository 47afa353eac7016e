"""A model's generation settings, to and from the keys of a GGUF file."""

from typing import Any

from transformers import GenerationConfig

from packweight.architectures.record import Values
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.gguf.vocabulary import PREFIX, stop_tokens


def read_generation_config(checkpoint: Checkpoint, config: Any) -> GenerationConfig:
    generation = GenerationConfig.from_model_config(config)
    try:
        stops = stop_tokens(checkpoint.metadata, getattr(config, "vocab_size", 0))
    except PackweightError as error:
        raise PackweightError(f"{checkpoint.path} is damaged: {error}. Convert it again") from error
    if stops:
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        if generation.pad_token_id is None:
            generation.pad_token_id = stops[0]
    generation._from_model_config = False
    return generation


def with_generation_config(keys: Values, generation: GenerationConfig | None, config: Any) -> Values:
    """A file's `keys`, the tokenizer's among them, changed so that they state `generation`."""
    stops = generation.eos_token_id if generation else None
    if not isinstance(stops, list):
        return keys
    size = config.get_text_config().vocab_size
    others = [number for number in stops if number != keys.get(PREFIX + "eos_token_id") and 0 <= number < size]
    return keys | dict(zip((PREFIX + "eot_token_id", PREFIX + "eom_token_id"), others[::-1], strict=False))
