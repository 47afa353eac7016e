"""transformers' configs, from whichever container: what of a stored one is trusted, and what it implies."""

import re
from typing import Any

import transformers
from transformers import PretrainedConfig, PreTrainedModel

from packweight.errors import PackweightError

# These name code or kernels to fetch and run or a file of the source, or would hand the weights to another quantizer.
_DROPPED_KEYS = re.compile(
    r"__.*|auto_map|custom_pipelines|transformers_weights|_?(attn|experts)_implementation.*"
    r"|quantization_(config|bit)|compression_config"
)
# Building a config or a model loops over these counts, so a wild one would hang it.
_LAYER_COUNTS = re.compile(r"(num|n)_(\w+_)?(layers?|experts)|(en|de)coder_layers|depth")
_FEW_LAYERS = 1024
_MOST_LABELS = 1 << 20
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def safe_settings(value: Any, tensor_count: int) -> Any:
    """The JSON of a stored config, less what could run code. Raises ValueError for counts that could hang."""
    if isinstance(value, list):
        return [safe_settings(item, tensor_count) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes an infinity
        return float(value["__float__"])
    most_layers = max(tensor_count, _FEW_LAYERS)
    for key, count in value.items():
        limit = most_layers if _LAYER_COUNTS.fullmatch(key) else _MOST_LABELS if key == "num_labels" else None
        if limit and isinstance(count, int) and count > limit:
            raise ValueError(f"{key} is {count}, more than its tensors can hold")
    return {key: safe_settings(item, tensor_count) for key, item in value.items() if not _DROPPED_KEYS.fullmatch(key)}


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
    # The language models of some multimodal ones are in no table.
    family = type(config).__name__.removesuffix("TextConfig")
    for name in (f"{family}ForCausalLM", f"{family}TextModel"):
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    raise PackweightError(f"transformers has no model for a {config.model_type} config; use `pw.load_into`")


def explain_failure(config: Any, error: Exception) -> str:
    """Why a model could not be built. A KeyError gives only the value that transformers did not find in a table."""
    missing = error.args[0] if isinstance(error, KeyError) and error.args else None
    keys = [key for key, value in vars(config.get_text_config()).items() if isinstance(value, str) and value == missing]
    return f"transformers knows no {keys[0]} {missing!r:.80}" if keys else str(error)
