"""Puts a saved LoRA on a model, which stays the stock class."""

from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def load_adapter(model: Any, source: str) -> None:
    """`source` is a folder that peft saved."""
    folder = user_path(source)
    # peft would ask the Hub for a file that the folder lacks.
    if not (folder / "adapter_config.json").is_file() or not any((folder / name).is_file() for name in _WEIGHTS):
        raise PackweightError(f"{source} is no adapter: that is a folder with adapter_config.json and {_WEIGHTS[0]}")
    try:
        import peft
    except ImportError as error:
        raise PackweightError("an adapter needs peft: pip install peft") from error
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.peft_type != peft.PeftType.LORA or getattr(config, "alora_invocation_tokens", None):
            raise ValueError("it is not a LoRA that applies to every token")
        config.inference_mode = True
        report = peft.PeftModel(model, config).eval().load_adapter(str(folder), "default", torch_device="cpu")
    except (ValueError, TypeError, KeyError, RuntimeError, SafetensorError, UnpicklingError, EOFError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])  # torch lists every misfit
        raise PackweightError(f"cannot load the adapter {source}: {cause}") from error
    # peft itself would pass over these.
    if misfits := [*report.unexpected_keys, *report.missing_keys]:
        raise PackweightError(f"the adapter {source} is for another model: only one of them has {misfits[0]}")
