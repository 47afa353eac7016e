"""The tokens to calibrate on: cut from the user's text, and sampled from the model itself."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from packweight.chat.prompts import Prompter, shared_length
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.models.continuation import context_limit, later_logits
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


@dataclass(frozen=True)
class TextMaker:
    """The model and the tokenizer are asked for only if they are needed."""

    request: Request
    skeleton: Any
    model: Callable[[], Any]
    tokenizer: Callable[[], Any]
    prompter: type[Prompter]
    store: Store
    report: Report

    def make(self) -> Text:
        """Token ids are used as they are. To documents, sampled windows are added."""
        request = self.request
        length = min(WINDOW, context_limit(self.skeleton) or WINDOW, request.tokens)
        if request.ids is not None:
            windows = self._cut(request.ids, [], length)
        elif not request.documents:
            windows = self._sampled(ceil_div(request.tokens, length), length)
        else:
            given = self._cut(self._tokenized(), start_tokens(self.tokenizer()), length)
            added = self._sampled(ceil_div(len(given), _GIVEN_PER_SAMPLED), given.shape[1])
            return Text(windows=torch.cat([given, added]), asked_for=len(given))
        return Text(windows=windows, asked_for=len(windows))

    def _cut(self, ids: Tensor, start: list[int], longest: int) -> Tensor:
        """Windows from all over `ids`, each after `start`."""
        ids, tokens = ids.reshape(1, -1) if ids.dim() == 1 else ids, self.request.tokens
        length = min(longest - len(start), ids.shape[1])
        if ids.numel() < FEWEST_TOKENS or length < 2:
            raise PackweightError(f"the calibration text has only {ids.numel()} tokens; give at least a few paragraphs")
        vocabulary = self.skeleton.config.get_text_config().vocab_size
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise PackweightError(f"the calibration text has tokens outside the model's vocabulary of {vocabulary}")
        if ids.numel() < min(tokens, 2 * WINDOW):
            warnings.warn(f"the calibration text has only {ids.numel()} tokens; a few thousand do better", stacklevel=2)
        windows = ids.unfold(1, length, length).flatten(0, 1)
        count = min(ceil_div(tokens, length + len(start)), len(windows))
        windows = windows[[index * len(windows) // count for index in range(count)]]
        return torch.cat([ids.new_tensor(start).expand(count, -1), windows], dim=1)

    def _tokenized(self) -> Tensor:
        documents, tokenizer, ids = self.request.documents, self.tokenizer(), []
        has_chats = any(not isinstance(document, str) for document in documents)
        if has_chats and not tokenizer.chat_template:
            raise PackweightError(
                'the calibration file holds chats, and the model has no chat template; give "text" lines'
            )
        with self.prompter(tokenizer) if has_chats else contextlib.nullcontext() as prompter:
            for document in documents:
                if isinstance(document, str):
                    ids += tokenizer.encode(f"{document}\n\n", add_special_tokens=False, verbose=False)
                elif prompter:
                    ids += prompter.chat(document, answer=False).ids
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    def _sampled(self, count: int, length: int) -> Tensor:
        """At temperature 1. A window continues a random token, so that they differ in topic.

        In a chat model, the first and every second one open a user's turn instead, and get a question and the answer.
        """
        start, opening, vocabulary = [], [], self.skeleton.config.get_text_config().vocab_size
        with contextlib.suppress(PackweightError):  # sampling can do without a tokenizer or a working template
            start, vocabulary = start_tokens(self.tokenizer()), min(len(self.tokenizer()), vocabulary)
            opening = self._chat_opening()
        if len(opening) > length // 2 or max(opening, default=0) >= vocabulary:
            opening = []
        batches = ceil_div(count, _LARGEST_BATCH)

        def sample(batch: int) -> Tensor:
            model, size = self.model(), len(range(batch, count, batches))
            generator = torch.Generator().manual_seed(self.request.seed + batch * 0x9E3779B1)
            ids = torch.randint(vocabulary, (size, 1), generator=generator, device="cpu")
            ids, cache = torch.cat([ids.new_tensor(start).expand(size, -1), ids], dim=1), None
            while True:
                known = opening[: ids.shape[1]]
                ids[::2, : len(known)] = ids.new_tensor(known)
                if ids.shape[1] >= length:
                    return ids
                self.report("sampling text", batch * length + ids.shape[1], batches * length)
                logits, cache = later_logits(model, ids, ids.shape[1] - 1, cache)
                ids = torch.cat([ids, draw(logits[:, 0, :vocabulary], generator)], dim=1)

        return torch.cat([self.store.remember(f"sampled.{n}", functools.partial(sample, n)) for n in range(batches)])

    def _chat_opening(self) -> list[int]:
        """All that comes before a user's first word."""
        if not self.tokenizer().chat_template:
            return []
        with self.prompter(self.tokenizer()) as prompter:
            one, other = (prompter.chat([{"role": "user", "content": text}]).ids for text in ("What", "1"))
        return one[: shared_length(one, other)]


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token [n, 1] from each row's distribution."""
    bounds = logits.detach().float().softmax(dim=-1).cpu().cumsum(dim=-1)
    if not bounds[:, -1].isfinite().all():
        raise PackweightError("the model's logits are not finite; calibrate it in float32 or bfloat16")
    chances = torch.rand(len(bounds), 1, generator=generator, device="cpu") * bounds[:, -1:]
    return torch.searchsorted(bounds, chances)
