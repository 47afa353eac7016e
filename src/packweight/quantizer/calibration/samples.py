"""The tokens to calibrate on: cut from the user's text, or sampled from the model itself."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.models.continuation import cache_name, context_limit
from packweight.quantizer.calibration.request import FEWEST_TOKENS, Request
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.progress import Report
from packweight.quantizer.text import start_tokens

WINDOW = 256
# Sensitivities are measured on this many further windows, which the error feedback was not fitted to.
_PROBE_WINDOWS = 4
_LARGEST_BATCH = 24
_CHARACTERS_PER_WINDOW = 12 * WINDOW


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
    if ids.numel() < FEWEST_TOKENS or length < 2:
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
    return torch.tensor(ids, dtype=torch.long, device="cpu"), start_tokens(tokenizer)


def sampled_windows(request: Request, model: Any, tokenizer: Callable[[], Any], store: Store, report: Report) -> Tensor:
    """Each window continues a random token, so that they differ in topic, and is sampled at temperature 1."""
    count, length = window_shape(request, model)
    config = model.config.get_text_config()
    try:
        start, vocabulary = start_tokens(tokenizer()), min(len(tokenizer()), config.vocab_size)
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
