"""What a folder holds beside its weights: the config and the generation settings."""

from typing import Any

import transformers
from transformers import GenerationConfig, PretrainedConfig

from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError
from packweight.models.chatglm.config import to_glm
from packweight.models.configs import model_class, safe_settings


def read_config(checkpoint: FolderCheckpoint, settings: dict[str, Any] | None = None) -> PretrainedConfig:
    """From `settings` if they are given, and otherwise from the folder's own."""
    settings, file = settings or checkpoint.metadata, checkpoint.folder / "config.json"
    if settings.get("model_type") == "chatglm":
        settings = to_glm(settings, checkpoint.folder)
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        raise PackweightError(
            f"{checkpoint.path} has no config.json with a model_type, so no transformers model can be built; "
            "open its weights with `pw.load` or `pw.load_into`"
        )
    model_type = model_type.removesuffix("_fused")
    if model_type not in transformers.CONFIG_MAPPING:
        raise PackweightError(
            f"{file}: transformers {transformers.__version__} has no model_type {model_type!r}, and code in a "
            "checkpoint is never run; upgrade transformers, or build the model yourself and use `pw.load_into`"
        )
    try:
        settings = safe_settings(settings | {"model_type": model_type}, len(checkpoint.tensors))
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        config.architectures = [model_class(config).__name__]
    except Exception as error:  # a config class may reject a value with any type of exception
        raise PackweightError(f"{file} does not describe a {model_type} model ({error}); repair it") from error
    config.name_or_path = str(checkpoint.folder)
    return config


def read_generation_config(checkpoint: FolderCheckpoint) -> GenerationConfig | None:
    file = checkpoint.folder / "generation_config.json"
    settings = read_json(file)
    if checkpoint.metadata.get("model_type") == "chatglm":
        from packweight.models.chatglm.tokenizer import turn_end_ids

        settings = {key: checkpoint.metadata.get(key) for key in ("eos_token_id", "pad_token_id")} | settings
        ends = settings["eos_token_id"] if isinstance(settings["eos_token_id"], list) else [settings["eos_token_id"]]
        if more := [end for end in turn_end_ids(checkpoint.folder) if end not in ends]:
            settings["eos_token_id"] = [end for end in ends if end is not None] + more
    try:
        return GenerationConfig.from_dict(settings) if settings else None
    except (ValueError, TypeError, AttributeError) as error:
        raise PackweightError(f"{file} is not a generation config ({error}); repair or delete it") from error
