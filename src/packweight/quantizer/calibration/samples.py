"""The tokens to calibrate on: cut from the user's text, and sampled from the model itself."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

from packweight.chat.prompts import Prompter, shared_length
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.models.continuation import cache_name, context_limit
from packweight.quantizer.calibration.documents import Document
from packweight.quantizer.calibration.request import FEWEST_TOKENS, WINDOW, Request
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.progress import Report
from packweight.quantizer.text import start_tokens

_LARGEST_BATCH = 24
# Rounding for one kind of text gains nothing on others. So for this many windows of it, the model adds one of its own.
_GIVEN_PER_SAMPLED = 4


class Text(TypedDict):
    windows: Tensor  # [n, length]
    asked_for: int  # how many come before those that are added


def calibration_text(
    request: Request, model: Any, tokenizer: Callable[[], Any], sample: Callable[[int, int], Tensor]
) -> Text:
    """Token ids are used as they are. To documents, sampled windows are added."""
    if request.ids is None and not request.documents:
        length = _window_length(request, model)
        windows = sample(ceil_div(request.tokens, length), length)
        return Text(windows=windows, asked_for=len(windows))
    given = _given_windows(request, model, tokenizer)
    added = [sample(ceil_div(len(given), _GIVEN_PER_SAMPLED), given.shape[1])] if request.ids is None else []
    return Text(windows=torch.cat([given, *added]), asked_for=len(given))


def _window_length(request: Request, model: Any) -> int:
    return min(WINDOW, context_limit(model) or WINDOW, request.tokens)


def _given_windows(request: Request, model: Any, tokenizer: Callable[[], Any]) -> Tensor:
    """Windows from all over the request's documents or ids."""
    start: list[int] = []
    if request.ids is None:
        ids, start = _tokenized(request.documents, tokenizer()), start_tokens(tokenizer())
    else:
        ids = request.ids
    ids = ids.reshape(1, -1) if ids.dim() == 1 else ids
    length = min(_window_length(request, model) - len(start), ids.shape[1])
    if ids.numel() < FEWEST_TOKENS or length < 2:
        raise PackweightError(f"the calibration text has only {ids.numel()} tokens; give at least a few paragraphs")
    vocabulary = model.config.get_text_config().vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise PackweightError(f"the calibration text has tokens outside the model's vocabulary of {vocabulary}")
    if ids.numel() < min(request.tokens, 2 * WINDOW):
        warnings.warn(f"the calibration text has only {ids.numel()} tokens; a few thousand do better", stacklevel=2)
    windows = ids.unfold(1, length, length).flatten(0, 1)
    count = min(ceil_div(request.tokens, length + len(start)), len(windows))
    windows = windows[[index * len(windows) // count for index in range(count)]]
    return torch.cat([ids.new_tensor(start).expand(count, -1), windows], dim=1)


def _tokenized(documents: list[Document], tokenizer: Any) -> Tensor:
    has_chats, ids = any(not isinstance(document, str) for document in documents), []
    if has_chats and not tokenizer.chat_template:
        raise PackweightError('the calibration file holds chats, and the model has no chat template; give "text" lines')
    with Prompter(tokenizer) if has_chats else contextlib.nullcontext() as prompter:
        for document in documents:
            if isinstance(document, str):
                ids += tokenizer.encode(f"{document}\n\n", add_special_tokens=False, verbose=False)
            elif prompter:
                ids += prompter.chat(document, answer=False).ids
    return torch.tensor(ids, dtype=torch.long, device="cpu")


def sampled_windows(
    count: int, length: int, seed: int, model: Any, tokenizer: Callable[[], Any], store: Store, report: Report
) -> Tensor:
    """Sampled at temperature 1. A window continues a random token, so that they differ in topic.

    In a chat model, the first and every second one open a user's turn instead, and get a question and the answer.
    """
    config = model.config.get_text_config()
    start, opening, vocabulary = [], [], config.vocab_size
    with contextlib.suppress(PackweightError):  # sampling can do without a tokenizer or a working template
        start, vocabulary = start_tokens(tokenizer()), min(len(tokenizer()), config.vocab_size)
        opening = _chat_opening(tokenizer())
    if len(opening) > length // 2 or max(opening, default=0) >= vocabulary:
        opening = []
    batches = ceil_div(count, _LARGEST_BATCH)
    pieces = []
    for batch in range(batches):
        if (key := f"sampled.{batch}") not in store:
            generator = torch.Generator().manual_seed(seed + batch * 0x9E3779B1)
            size = len(range(batch, count, batches))
            ids = torch.randint(vocabulary, (size, 1), generator=generator, device="cpu")
            ids, cache = torch.cat([ids.new_tensor(start).expand(size, -1), ids], dim=1), None
            while True:
                known = opening[: ids.shape[1]]
                ids[::2, : len(known)] = ids.new_tensor(known)
                if ids.shape[1] >= length:
                    break
                report("sampling text", batch * length + ids.shape[1], batches * length)
                ids, cache = _extended(model, ids, cache, vocabulary, generator)
            store[key] = ids
        pieces.append(store[key])
    return torch.cat(pieces)


def _chat_opening(tokenizer: Any) -> list[int]:
    """All that comes before a user's first word."""
    if not tokenizer.chat_template:
        return []
    with Prompter(tokenizer) as prompter:
        one, other = (prompter.chat([{"role": "user", "content": text}]).ids for text in ("What", "1"))
    return one[: shared_length(one, other)]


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
