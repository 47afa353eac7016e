"""What a folder holds beside its weights: the config, the generation settings and the tokenizer."""

import re
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, pre_tokenizers
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError
from packweight.models.chatglm.config import to_glm

# These name code or kernels to fetch and run, or would hand the weights to another quantizer.
_DROPPED_KEYS = re.compile(r"auto_map|custom_pipelines|quantization_(config|bit)|_?(attn|experts)_implementation.*")
# Building a config or a model loops over these counts, so a wild one would hang it.
_LAYER_COUNTS = re.compile(r"(num|n)_(\w+_)?(layers?|experts)|(en|de)coder_layers|depth")
_FEW_LAYERS = 1024
_MOST_LABELS = 1 << 20
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "*.model", "vocab.*")
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def read_config(checkpoint: FolderCheckpoint) -> PretrainedConfig:
    settings, file = checkpoint.metadata, checkpoint.folder / "config.json"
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
        settings = _cleaned(settings | {"model_type": model_type}, max(len(checkpoint.tensors), _FEW_LAYERS))
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        config.architectures = [model_class(config).__name__]
    except Exception as error:  # a config class may reject a value with any type of exception
        raise PackweightError(f"{file} does not describe a {model_type} model ({error}); repair it") from error
    config.name_or_path = str(checkpoint.folder)
    return config


def model_class(config: PretrainedConfig) -> type[PreTrainedModel]:
    """The class that the config names if transformers has it, and else the one that generates."""
    for name in config.architectures or ():
        named: Any = getattr(transformers, str(name), None)
        if isinstance(named, type) and getattr(named, "config_class", None) is type(config):
            return named
    tasks = _TASKS if config.is_encoder_decoder else _TASKS[2:]
    for table in (*(f"MODEL_FOR_{task}_MAPPING" for task in tasks), "MODEL_MAPPING"):
        if type(config) in getattr(transformers, table):
            return getattr(transformers, table)[type(config)]
    raise PackweightError(f"transformers has no model for a {config.model_type} config; use `pw.load_into`")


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


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def read_tokenizer(source: FolderCheckpoint | Path) -> PreTrainedTokenizerBase:
    """A folder need not hold weights."""
    folder = source if isinstance(source, Path) else source.folder
    if not has_tokenizer(folder):
        raise PackweightError(f"{folder} has no tokenizer files; copy them from the original model")
    kind = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class")).lower()
    glm = read_json(folder / "config.json").get("model_type") == "chatglm" or kind.startswith("chatglm")
    if glm and not (folder / "tokenizer.json").is_file():
        from packweight.models.chatglm import tokenizer

        return tokenizer.read_tokenizer(folder)
    loader = transformers.PreTrainedTokenizerFast if glm else transformers.AutoTokenizer
    try:
        loaded = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        _restore_cuts(loaded, folder / "tokenizer.json")
    except Exception as error:  # `tokenizers` raises the bare type
        raise PackweightError(
            f"cannot read the tokenizer of {folder} ({error}); copy its files from the original model"
        ) from error
    return loaded


def _restore_cuts(tokenizer: Any, file: Path) -> None:
    """GPT2Tokenizer puts its own cuts in place of the file's, though SmolLM2 was trained on single digits."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and file.is_file():
        stated = Tokenizer.from_file(str(file)).pre_tokenizer
        if isinstance(stated, pre_tokenizers.Sequence):
            backend.pre_tokenizer = stated


def _cleaned(value: Any, most_layers: int) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, most_layers) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes an infinity
        return float(value["__float__"])
    for key, count in value.items():
        limit = most_layers if _LAYER_COUNTS.fullmatch(key) else _MOST_LABELS if key == "num_labels" else None
        if limit and isinstance(count, int) and count > limit:
            raise ValueError(f"{key} is {count}, more than its tensors can hold")
    return {key: _cleaned(item, most_layers) for key, item in value.items() if not _DROPPED_KEYS.fullmatch(key)}
