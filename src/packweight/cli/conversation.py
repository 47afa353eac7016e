"""A model that answers on stdout, token by token, and reports its speed on stderr."""

import time
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from packweight.cli.loading import Loader, describe_path
from packweight.cli.output import note, prose
from packweight.cli.sampling import Sampling
from packweight.errors import PackweightError
from packweight.models.continuation import Continuation, context_limit


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # when the prompt went in, then when each token came out

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(prose(text.replace("\r", "")), stream_end)


class Conversation:
    def __init__(
        self, loader: Loader, source: str, tokenizer: Any, sampling: Sampling, max_new_tokens: int, system: str | None
    ) -> None:
        model = loader.model(source)
        note(f"loaded in {loader.seconds:.1f} s; {describe_path(model)}")
        sampling.apply_seed()
        self._continuation = Continuation(model)
        self._tokenizer = tokenizer
        self._max_new_tokens = max_new_tokens
        self._sampling = sampling.arguments()
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening

    def forget(self) -> None:
        self._messages = self._opening

    def answer(self, question: str) -> None:
        """One more turn of the conversation, through the chat template. A turn that fails is not remembered."""
        asked = [*self._messages, {"role": "user", "content": question}]
        try:
            text = self._tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise whatever Python's operators do
            raise PackweightError(
                f"the model's chat template failed: {error}. Try without --system, or `generate --raw`"
            ) from error
        self._messages = [*asked, {"role": "assistant", "content": self.complete(text, add_special_tokens=False)}]

    def complete(self, text: str, add_special_tokens: bool = True) -> str:
        # Bytes that were not valid in the terminal's encoding arrive as lone surrogates, which tokenizers refuse.
        ids = self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=add_special_tokens)
        if not ids:
            raise PackweightError("the prompt is empty; give some text to continue")
        limit = context_limit(self._continuation.model) or len(ids) + self._max_new_tokens
        if len(ids) >= limit:
            raise PackweightError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {limit}; shorten it"
            )
        room = min(self._max_new_tokens, limit - len(ids))
        printer = _Printer(self._tokenizer)
        new = self._continuation.generate(torch.tensor([ids]), max_new_tokens=room, streamer=printer, **self._sampling)
        report = _speeds(len(ids), self._continuation.reused, printer.times)
        if new.shape[1] == room:
            report += "; reached --max-new-tokens" if room == self._max_new_tokens else "; the context is full"
        note(report)
        return self._tokenizer.decode(new[0], skip_special_tokens=True)


def _speeds(prompt_tokens: int, reused: int, times: list[float]) -> str:
    start, first, *later = times
    fresh = prompt_tokens - reused
    cached = f" (and {reused} cached)" if reused else ""
    # The first new token comes out of the prompt's pass.
    rate = f" at {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
    return f"prompt: {fresh} tokens{cached} at {fresh / (first - start):.1f} tokens/s; new: {1 + len(later)}{rate}"
