"""Generation settings that say how to sample, but leave it to the caller whether to.

GGUF files are like that. transformers takes it for a mistake: it warns in `generate`, and refuses to save it.
"""

import copy
from typing import Any

from transformers import GenerationConfig

from packweight.errors import PackweightError

SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class SamplingDefaults(GenerationConfig):
    def validate(self, *arguments: Any, **options: Any) -> None:
        checked = copy.copy(self)
        for name in () if self.do_sample else SAMPLING:
            setattr(checked, name, None)
        GenerationConfig.validate(checked, *arguments, **options)


def generation_config(settings: dict[str, Any]) -> GenerationConfig:
    """The settings may come from a stranger, so they can replace no method and no private attribute."""
    if unknown := [name for name in settings if name.startswith("_") or hasattr(GenerationConfig, name)]:
        raise PackweightError(f"{unknown[0]!r:.80} is not a setting")
    if settings.get("do_sample") or not settings.keys() & SAMPLING:
        return GenerationConfig(**settings, _from_model_config=False)
    return SamplingDefaults(**settings, _from_model_config=False)
