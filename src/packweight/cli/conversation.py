"""A model that answers on stdout, token by token, and reports its speed on stderr."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from packweight.architectures.vision.table import tower_of_type
from packweight.chat.dialects import reasoning_of
from packweight.chat.prompts import Prompt, Prompter
from packweight.chat.replies import Detokenizer, Piece, ReplyParser
from packweight.cli.loading import Loader, describe_path
from packweight.cli.output import note, prose
from packweight.cli.sampling import Sampling
from packweight.errors import PackweightError
from packweight.models.continuation import Continuation, context_limit


class _Printer(BaseStreamer):
    """The answer goes to stdout, and the reasoning to stderr."""

    def __init__(self, tokenizer: Any, parser: ReplyParser) -> None:
        self._detokenizer, self._parser = Detokenizer(tokenizer, marks=parser.marks), parser
        self._console, self._is_reasoning = Console(stderr=True), False
        self.times: list[float] = []  # when the prompt went in, then when each token came out
        self.answer = ""

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        for token in value.flatten().tolist() if len(self.times) > 1 else ():
            self._show(self._parser.feed(self._detokenizer.feed(token)))

    def end(self) -> None:
        self._show([*self._parser.feed(self._detokenizer.feed(None)), *self._parser.finish(), Piece("content", "")])
        print(flush=True)

    def _show(self, pieces: list[Piece]) -> None:
        for kind, text, _ in pieces:
            if self._is_reasoning != (kind == "reasoning"):
                self._console.out("\n" if self._is_reasoning else "Thinking:", style="dim", highlight=False)
                self._is_reasoning = not self._is_reasoning
            if self._is_reasoning:
                self._console.out(prose(text.replace("\r", "")), style="dim", highlight=False, end="")
            else:
                self.answer += text
                print(prose(text.replace("\r", "")), end="", flush=True)


class Conversation:
    def __init__(
        self,
        loader: Loader,
        source: str,
        prompter: Prompter,
        sampling: Sampling,
        max_new_tokens: int,
        system: str | None,
    ) -> None:
        model = loader.model(source)
        note(f"loaded in {loader.seconds:.1f} s; {describe_path(model)}")
        sampling.apply_seed()
        self._continuation = Continuation(model)
        self._prompter, self._reasoning = prompter, reasoning_of(prompter.template, prompter.tokenizer)
        self._max_new_tokens = max_new_tokens
        self._sampling = sampling.arguments()
        self._opening = [] if system is None else [{"role": "system", "content": _checked(system)}]
        self._arguments: dict[str, Any] = {}
        self.forget()

    @property
    def takes_images(self) -> bool:
        return self._prompter.processor is not None

    def forget(self) -> None:
        self._messages: list[dict[str, Any]] = self._opening

    def think(self, enabled: bool | None) -> None:
        if enabled is not None:
            self._arguments = self._prompter.thinking(enabled)
            if not self._arguments:
                raise PackweightError("this model's chat template has no switch for thinking")

    def answer(self, question: str, images: Sequence[bytes] = ()) -> None:
        """One more turn of the conversation, through the chat template. A turn that fails is not remembered."""
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": _checked(question)}]
        asked = [*self._messages, {"role": "user", "content": parts if images else question}]
        prompt = self._prompter.chat(asked, arguments=self._arguments)
        reply = self._complete(prompt, ReplyParser(self._prompter.tokenizer, prompt.ids, self._reasoning))
        self._messages = [*asked, {"role": "assistant", "content": reply}]

    def continue_raw(self, text: str, images: Sequence[bytes]) -> None:
        """The images come first, unless the text says where they go."""
        tower = tower_of_type(self._continuation.model.config.model_type)
        token = str(getattr(self._prompter.processor, "image_token", ""))
        text = text if token in text else (tower.marker if tower else token) * len(images) + text
        if token and text.count(token) != len(images):
            raise PackweightError(
                f"the prompt has {text.count(token)} of {token}, which stands for an image, and there are {len(images)}"
            )
        self._complete(self._prompter.raw(_checked(text), images=images), ReplyParser(self._prompter.tokenizer))

    def _complete(self, prompt: Prompt, parser: ReplyParser) -> str:
        ids = prompt.ids
        if not ids:
            raise PackweightError("the prompt is empty; give some text to continue")
        limit = context_limit(self._continuation.model) or len(ids) + self._max_new_tokens
        if len(ids) >= limit:
            raise PackweightError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {limit}; shorten it"
            )
        room, printer = min(self._max_new_tokens, limit - len(ids)), _Printer(self._prompter.tokenizer, parser)
        options = {"max_new_tokens": room, "streamer": printer, **self._sampling}
        new = self._continuation.generate(torch.tensor([ids]), prompt.images, **options)
        report = _speeds(len(ids), self._continuation.reused, printer.times)
        if new.shape[1] == room:
            report += "; reached --max-new-tokens" if room == self._max_new_tokens else "; the context is full"
        note(report)
        return printer.answer


def _checked(text: str) -> str:
    """Bytes that were not valid in the terminal's encoding arrive as lone surrogates."""
    try:
        return text.encode().decode()
    except UnicodeEncodeError as error:
        raise PackweightError("the prompt has bytes that are no text here; set the terminal to UTF-8") from error


def _speeds(prompt_tokens: int, reused: int, times: list[float]) -> str:
    start, first, *later = times
    fresh = prompt_tokens - reused
    cached = f" (and {reused} cached)" if reused else ""
    # The first new token comes out of the prompt's pass.
    rate = f" at {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
    return f"prompt: {fresh} tokens{cached} at {fresh / (first - start):.1f} tokens/s; new: {1 + len(later)}{rate}"
