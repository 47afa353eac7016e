"""Where a folder says how it is quantized, and how those settings are checked."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from packweight.checkpoints.folder.files import read_json
from packweight.errors import PackweightError

# Older checkpoints keep their settings only in their tool's own file. Each has its method, and a key that it needs.
SIDE_FILES = {
    "quantize_config.json": ("gptq", "bits"),
    "quant_config.json": ("awq", "w_bit"),
    "hf_quant_config.json": ("modelopt", "quantization"),
}
_ZEROS = "checkpoint_format"


def find_settings(folder: Path, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `quantization_config`, which is empty for a dense folder."""
    text = config.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, Mapping) else None
    settings = config.get("quantization_config") or config.get("compression_config") or inner or {}
    if not isinstance(settings, Mapping):
        raise PackweightError(f"{folder / 'config.json'}: quantization_config should be an object; repair it")
    if config.get("quantization_bit"):  # ChatGLM's, perhaps saved over a checkpoint that left its files
        return settings
    for name, (method, key) in SIDE_FILES.items():
        # Some configs name no method, and then their keys tell it.
        implied = "modelopt" if "quant_algo" in settings else method if not settings or key in settings else None
        if (settings.get("quant_method") or implied) == method and key in (side := read_json(folder / name)):
            # No tensor tells GPTQ's two zero conventions apart.
            if len({str(each[_ZEROS]).lower() for each in (side, settings) if each.get(_ZEROS)}) > 1:
                raise PackweightError(f"{folder}: config.json and {name} disagree on {_ZEROS}; correct one of them")
            return {"quant_method": method} | _stated(side) | _stated(settings)
    return settings


def _stated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A null in one file must not hide what the other says."""
    return {key: value for key, value in settings.items() if value is not None}


def choice(settings: Mapping[str, Any], key: str, supported: Collection[Any], default: Any = None) -> Any:
    """A setting, in lower case, that has to be one of `supported`."""
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(each) and value == each for each in supported):
        raise unsupported(f"{key}={settings.get(key)!r:.80}", " or ".join(map(str, supported)))
    return value


def unsupported(variant: str, supported: str = "") -> PackweightError:
    only = f", only {supported}" if supported else ""
    return PackweightError(f"{variant} is not supported{only}; use another copy of the model, or the unquantized one")


def size_setting(key: str, value: Any) -> int:
    """The side of a group or a block. 0 stands for all, which configs write as -1."""
    if type(value) is not int or not (0 < value < 2**31 or value == -1):
        raise PackweightError(f"its config cannot have {key}={value!r:.80}; repair it")
    return max(value, 0)


def block_setting(key: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise PackweightError(f"its config cannot have {key}={value!r:.80}; repair it")
    return size_setting(key, value[0]), size_setting(key, value[1])
