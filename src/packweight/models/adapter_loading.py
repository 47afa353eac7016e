"""Puts a saved LoRA on a model, which stays the stock class."""

from typing import Any

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError


def load_adapter(model: Any, source: str) -> None:
    """`source` is a folder that peft saved."""
    folder = user_path(source)
    if not (folder / "adapter_config.json").is_file():
        raise PackweightError(f"{source} is no adapter: that is a folder with an adapter_config.json")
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
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise PackweightError(f"cannot load the adapter {source}: {error}") from error
    # peft itself would pass over these.
    if misfits := [*report.unexpected_keys, *report.missing_keys]:
        raise PackweightError(f"the adapter {source} is for another model: only one of them has {misfits[0]}")
