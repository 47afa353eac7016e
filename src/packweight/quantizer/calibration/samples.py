"""The tokens to calibrate on: cut from the user's text, or sampled from the model itself."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.models.continuation import cache_name, context_limit
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.recipes import BUDGETED, nearest_recipe, takes_feedback
from packweight.quantizer.streaming import Report
from packweight.quantizer.text import read_text

SELF, NONE = "self", "none"
DEFAULT_TOKENS = 4096
WINDOW = 256
# Sensitivities are measured on this many further windows, which the error feedback was not fitted to.
_PROBE_WINDOWS = 4
_LARGEST_BATCH = 24
_FEWEST_TOKENS = 16
_CHARACTERS_PER_WINDOW = 12 * WINDOW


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
        if not isinstance(tokens, int) or tokens < _FEWEST_TOKENS:
            raise PackweightError(f"calibration takes a whole number of at least {_FEWEST_TOKENS} tokens, not {tokens}")
        if not isinstance(seed, int) or not 0 <= seed < 1 << 31:
            raise PackweightError(f"the seed is a whole number from 0 to 2^31 - 1, not {seed!r}")
        if isinstance(calibration, Tensor) and not calibration.is_floating_point() and calibration.dim() in (1, 2):
            return cls(ids=calibration.long().cpu(), tokens=tokens)
        if isinstance(calibration, str) and calibration == SELF:
            return cls(tokens=tokens, seed=seed)
        if isinstance(calibration, os.PathLike) or (isinstance(calibration, str) and _names_a_file(calibration)):
            path = Path(calibration).expanduser()
            return cls(read_text(path), tokens=tokens, title=path.name)
        texts = [calibration] if isinstance(calibration, str) else calibration
        if isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts):
            return cls("\n\n".join(texts), tokens=tokens)
        raise PackweightError(
            f"for a model, calibration= is text, a text file's path, token ids, {SELF!r}, {NONE!r}, or a dict of "
            f"each layer's inputs with parameter names as keys; not a {type(calibration).__name__}"
        )


def choose_request(
    model: Any, format: str, bits: Any, has_importance: bool, calibration: Any, tokens: int | None, seed: int
) -> Request | None:
    """None if the work is to use no text. A budget of bits calibrates by default, where that is possible."""
    nearest_recipe(format, bits)
    if calibration is None and bits is not None and not has_importance:
        if is_language_model(model):
            calibration = SELF
        elif format in BUDGETED:
            warnings.warn("only a causal language model can be calibrated, so all layers count alike", stacklevel=3)
    if calibration is None or (isinstance(calibration, str) and calibration == NONE):
        if tokens is not None:
            raise PackweightError(f"a number of calibration tokens needs a calibration: a text file, or {SELF!r}")
        return None
    if not takes_feedback(format):
        raise PackweightError(f"{format} takes no calibration; GGUF's block types, HIGGS and exl2 do")
    if has_importance:
        raise PackweightError("give an importance matrix or a calibration, not both: calibration includes it")
    if not is_language_model(model):
        raise PackweightError("only a causal language model can be calibrated on text; leave the calibration out")
    return Request.of(calibration, tokens, seed)


def _names_a_file(text: str) -> bool:
    return os.path.isfile(text) or len(text.split()) == 1  # noqa: PTH113 (Path would raise on a long text)


def is_language_model(model: Any) -> bool:
    """Whether the model predicts each next token from token ids alone."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def window_shape(request: Request, model: Any) -> tuple[int, int]:
    """How many windows are wanted, those for the sensitivities included, and their length."""
    length = min(WINDOW, context_limit(model) or WINDOW, request.tokens)
    return ceil_div(request.tokens, length) + _PROBE_WINDOWS, length


def split_windows(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Those for the moments, and those for the sensitivities. A very short text has to serve both."""
    count = min(_PROBE_WINDOWS, len(windows) // 2)
    held_out = torch.zeros(len(windows), dtype=torch.bool, device="cpu")
    held_out[[index * len(windows) // count for index in range(count)]] = True
    return windows[~held_out], windows[held_out] if count else windows


def given_windows(request: Request, model: Any, tokenizer: Callable[[], Any]) -> Tensor:
    """Windows from all over the request's text or ids."""
    count, length = window_shape(request, model)
    start: list[int] = []
    if request.ids is None:
        ids, start = _tokenized(request.text or "", count, tokenizer())
    else:
        ids = request.ids
    ids = ids.reshape(1, -1) if ids.dim() == 1 else ids
    length = min(length - len(start), ids.shape[1])
    if ids.numel() < _FEWEST_TOKENS or length < 2:
        raise PackweightError(f"the calibration text has only {ids.numel()} tokens; give at least a few paragraphs")
    vocabulary = model.config.get_text_config().vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise PackweightError(f"the calibration text has tokens outside the model's vocabulary of {vocabulary}")
    if ids.numel() < min(request.tokens, 2 * WINDOW):
        warnings.warn(f"the calibration text has only {ids.numel()} tokens; a few thousand do better", stacklevel=2)
    windows = ids.unfold(1, length, length).flatten(0, 1)
    count = min(ceil_div(request.tokens, length + len(start)) + _PROBE_WINDOWS, len(windows))
    windows = windows[[index * len(windows) // count for index in range(count)]]
    return torch.cat([ids.new_tensor(start).expand(count, -1), windows], dim=1)


def _tokenized(text: str, windows: int, tokenizer: Any) -> tuple[Tensor, list[int]]:
    if len(text) > windows * _CHARACTERS_PER_WINDOW:
        places = (index * len(text) // windows for index in range(windows))
        text = "\n\n".join(text[place : place + _CHARACTERS_PER_WINDOW] for place in places)
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return torch.tensor(ids, dtype=torch.long, device="cpu"), _start_tokens(tokenizer)


def _start_tokens(tokenizer: Any) -> list[int]:
    return [first for first in tokenizer.encode("a")[:1] if first == tokenizer.bos_token_id]


def sampled_windows(request: Request, model: Any, tokenizer: Callable[[], Any], store: Store, report: Report) -> Tensor:
    """Each window continues a random token, so that they differ in topic, and is sampled at temperature 1."""
    count, length = window_shape(request, model)
    config = model.config.get_text_config()
    try:
        start, vocabulary = _start_tokens(tokenizer()), min(len(tokenizer()), config.vocab_size)
    except PackweightError:  # sampling can do without one
        start, vocabulary = [], config.vocab_size
    batches = ceil_div(count, _LARGEST_BATCH)
    pieces = []
    for batch in range(batches):
        if (key := f"sampled.{batch}") not in store:
            generator = torch.Generator().manual_seed(request.seed + batch * 0x9E3779B1)
            size = len(range(batch, count, batches))
            ids = torch.randint(vocabulary, (size, 1), generator=generator, device="cpu")
            ids, cache = torch.cat([ids.new_tensor(start).expand(size, -1), ids], dim=1), None
            while ids.shape[1] < length:
                report("sampling text", batch * length + ids.shape[1], batches * length)
                ids, cache = _extended(model, ids, cache, vocabulary, generator)
            store[key] = ids
        pieces.append(store[key])
    return torch.cat(pieces)


def _extended(model: Any, ids: Tensor, cache: Any, vocabulary: int, generator: torch.Generator) -> tuple[Tensor, Any]:
    name, fresh = cache_name(model), ids if cache is None else ids[:, -1:]
    output = model(fresh.to(model.device), use_cache=True, **{name: cache})
    return torch.cat([ids, draw(output.logits[:, -1, :vocabulary], generator)], dim=1), output.get(name)


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token [n, 1] from each row's distribution."""
    bounds = logits.detach().float().softmax(dim=-1).cpu().cumsum(dim=-1)
    if not bounds[:, -1].isfinite().all():
        raise PackweightError("the model's logits are not finite; calibrate it in float32 or bfloat16")
    chances = torch.rand(len(bounds), 1, generator=generator, device="cpu") * bounds[:, -1:]
    return torch.searchsorted(bounds, chances)
