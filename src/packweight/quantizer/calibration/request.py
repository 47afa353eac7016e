"""What the user's arguments ask to calibrate on."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError
from packweight.quantizer.recipes import Recipe
from packweight.quantizer.text import read_text

SELF, NONE = "self", "none"
DEFAULT_TOKENS = 4096
FEWEST_TOKENS = 16
# A path that does not exist should be an error, and not a very short text.
_LIKE_A_PATH = re.compile(r"(~|\.{0,2}[/\\]|[A-Za-z]:[/\\]).{0,255}|.{1,255}\.[A-Za-z]\w{0,7}|[!-~]{1,255}", re.ASCII)


@dataclass(frozen=True)
class Request:
    """What to calibrate on. With neither text nor ids, the model samples its own."""

    text: str | None = None
    ids: Tensor | None = None
    tokens: int = DEFAULT_TOKENS
    seed: int = 0
    title: str = "self-sampled"

    @classmethod
    def of(cls, calibration: object, tokens: int | None = None, seed: int = 0) -> Self:
        tokens = DEFAULT_TOKENS if tokens is None else tokens
        if not isinstance(tokens, int) or tokens < FEWEST_TOKENS:
            raise PackweightError(f"calibration takes a whole number of at least {FEWEST_TOKENS} tokens, not {tokens}")
        if not isinstance(seed, int) or not 0 <= seed < 1 << 31:
            raise PackweightError(f"the seed is a whole number from 0 to 2^31 - 1, not {seed!r}")
        if isinstance(calibration, Tensor) and not calibration.is_floating_point() and calibration.dim() in (1, 2):
            return cls(ids=calibration.long().cpu(), tokens=tokens)
        if isinstance(calibration, str) and calibration == SELF:
            return cls(tokens=tokens, seed=seed)
        if isinstance(calibration, os.PathLike) or (isinstance(calibration, str) and _names_a_file(calibration)):
            path = user_path(calibration)
            return cls(read_text(path), tokens=tokens, title=path.name)
        texts = [calibration] if isinstance(calibration, str) else calibration
        if isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts):
            return cls("\n\n".join(texts), tokens=tokens)
        raise PackweightError(
            f"for a model, calibration= is text, a text file's path, token ids, {SELF!r}, {NONE!r}, or a dict of "
            f"each layer's inputs with parameter names as keys; not a {type(calibration).__name__}"
        )


def wants_text(recipe: Recipe, has_importance: bool, calibration: Any) -> bool:
    """A budget of bits calibrates by default, where that is possible."""
    if calibration is None:
        return recipe.bits is not None and not has_importance
    return not (isinstance(calibration, str) and calibration == NONE)


def choose_request(
    model: Any, recipe: Recipe, has_importance: bool, calibration: Any, tokens: int | None, seed: int
) -> Request | None:
    """None if the work is to use no text."""
    wanted = wants_text(recipe, has_importance, calibration)
    if wanted and calibration is None:
        calibration, wanted = SELF, _is_language_model(model)
        if not wanted and recipe.is_budget:
            warnings.warn("only a causal language model can be calibrated, so all layers count alike", stacklevel=3)
    if not wanted:
        if tokens is not None:
            raise PackweightError(f"a number of calibration tokens needs a calibration: a text file, or {SELF!r}")
        return None
    if not recipe.format.takes_calibration:
        raise PackweightError(f"{recipe.name} takes no calibration; GGUF's block types, HIGGS, exl2 and w4a16 do")
    if has_importance:
        raise PackweightError("give an importance matrix or a calibration, not both: calibration includes it")
    if not _is_language_model(model):
        raise PackweightError("only a causal language model can be calibrated on text; leave the calibration out")
    return Request.of(calibration, tokens, seed)


def _names_a_file(text: str) -> bool:
    return bool(_LIKE_A_PATH.fullmatch(text)) or os.path.isfile(user_path(text))  # noqa: PTH113 (Path raises if long)


def _is_language_model(model: Any) -> bool:
    """Whether the model predicts each next token from token ids alone."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"
