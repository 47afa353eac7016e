"""What the user's arguments ask to calibrate on."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.quantizer.calibration.documents import Document, excerpts, read_documents
from packweight.quantizer.recipes import Recipe

SELF, NONE = "self", "none"
FEWEST_TOKENS, WINDOW = 16, 256
_CHARACTERS_PER_WINDOW = 12 * WINDOW
# A path that does not exist should be an error, and not a very short text.
_LIKE_A_PATH = re.compile(r"(~|\.{0,2}[/\\]|[A-Za-z]:[/\\]).{0,255}|.{1,255}\.[A-Za-z]\w{0,7}|[!-~]{1,255}", re.ASCII)


class Effort(NamedTuple):
    tokens: int
    distils: bool = False
    prefers_gpu: bool = False


EFFORTS = {"quick": Effort(512), "normal": Effort(2048), "best": Effort(8192, distils=True, prefers_gpu=True)}


@dataclass(frozen=True)
class Request:
    """What to calibrate on. With neither documents nor ids, the model samples its own text."""

    effort: Effort
    tokens: int
    documents: list[Document] = field(default_factory=list)
    ids: Tensor | None = None
    seed: int = 0
    title: str = "self-sampled"

    @classmethod
    def of(cls, calibration: object, tokens: int | None = None, seed: int = 0, effort: str | None = None) -> Self:
        if effort not in (None, *EFFORTS):
            raise PackweightError(f"the effort is one of {', '.join(EFFORTS)}, not {effort!r}")
        level = EFFORTS[effort or "normal"]
        tokens = level.tokens if tokens is None else tokens
        if not isinstance(tokens, int) or tokens < FEWEST_TOKENS:
            raise PackweightError(f"calibration takes a whole number of at least {FEWEST_TOKENS} tokens, not {tokens}")
        if not isinstance(seed, int) or not 0 <= seed < 1 << 31:
            raise PackweightError(f"the seed is a whole number from 0 to 2^31 - 1, not {seed!r}")
        if isinstance(calibration, Tensor) and not calibration.is_floating_point() and calibration.dim() in (1, 2):
            return cls(level, tokens, ids=calibration.long().cpu())
        if isinstance(calibration, str) and calibration == SELF:
            return cls(level, tokens, seed=seed)
        amount = ceil_div(tokens, WINDOW), _CHARACTERS_PER_WINDOW
        if isinstance(calibration, os.PathLike) or (isinstance(calibration, str) and _names_a_file(calibration)):
            path = user_path(calibration)
            return cls(level, tokens, read_documents(path, *amount), seed=seed, title=path.name)
        texts = [calibration] if isinstance(calibration, str) else calibration
        if isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts):
            return cls(level, tokens, excerpts("\n\n".join(texts), *amount), seed=seed)
        raise PackweightError(
            f"for a model, calibration= is text, a text file's path, token ids, {SELF!r}, {NONE!r}, or a dict of "
            f"each layer's inputs with parameter names as keys; not a {type(calibration).__name__}"
        )


def wants_text(recipe: Recipe, has_importance: bool, calibration: Any, effort: str | None) -> bool:
    """A budget calibrates by default, where that is possible."""
    if calibration is None:
        return effort is not None or (recipe.has_limit and not has_importance)
    return not (isinstance(calibration, str) and calibration == NONE)


def choose_request(
    model: Any,
    recipe: Recipe,
    has_importance: bool,
    calibration: Any,
    tokens: int | None,
    seed: int,
    effort: str | None,
) -> Request | None:
    """None if the work is to use no text."""
    wanted = wants_text(recipe, has_importance, calibration, effort)
    if wanted and calibration is None:
        calibration, wanted = SELF, effort is not None or _is_language_model(model)
        if not wanted and recipe.is_budget:
            warnings.warn("only a causal language model can be calibrated, so all layers count alike", stacklevel=3)
    if not wanted:
        if tokens is not None or effort is not None:
            what = "a number of calibration tokens" if effort is None else "an effort"
            raise PackweightError(f"{what} needs a calibration: a text file, or {SELF!r}")
        return None
    if not recipe.format.takes_calibration:
        raise PackweightError(f"{recipe.name} takes no calibration; GGUF's block types, HIGGS, exl2 and w4a16 do")
    if has_importance:
        raise PackweightError("give an importance matrix or a calibration, not both: calibration includes it")
    if not _is_language_model(model):
        raise PackweightError("only a causal language model can be calibrated on text; leave the calibration out")
    return Request.of(calibration, tokens, seed, effort)


def _names_a_file(text: str) -> bool:
    return bool(_LIKE_A_PATH.fullmatch(text)) or os.path.isfile(user_path(text))  # noqa: PTH113 (Path raises if long)


def _is_language_model(model: Any) -> bool:
    """Whether the model predicts each next token from token ids alone."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"
