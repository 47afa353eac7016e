"""A model that answers on stdout, token by token, and reports its speed on stderr."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from packweight.architectures.vision.table import tower_of_type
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
        self,
        loader: Loader,
        source: str,
        tokenizer: Any,
        sampling: Sampling,
        max_new_tokens: int,
        system: str | None,
        processor: Any,
    ) -> None:
        model = loader.model(source)
        note(f"loaded in {loader.seconds:.1f} s; {describe_path(model)}")
        sampling.apply_seed()
        self._continuation = Continuation(model)
        self._tokenizer = tokenizer
        self._max_new_tokens = max_new_tokens
        self._sampling = sampling.arguments()
        self._processor = processor
        self._opening = [] if system is None else [self._message("system", system)]
        self.forget()

    @property
    def takes_images(self) -> bool:
        return self._processor is not None

    def forget(self) -> None:
        self._messages, self._images = self._opening, list[Any]()

    def answer(self, question: str, images: Sequence[Any] = ()) -> None:
        """One more turn of the conversation, through the chat template. A turn that fails is not remembered."""
        asked, shown = [*self._messages, self._message("user", question, len(images))], [*self._images, *images]
        try:
            template = self._processor or self._tokenizer
            text = template.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise whatever Python's operators do
            raise PackweightError(
                f"the model's chat template failed: {error}. Try without --system, or `generate --raw`"
            ) from error
        reply = self.complete(text, shown, add_special_tokens=False)
        self._messages, self._images = [*asked, self._message("assistant", reply)], shown

    def with_markers(self, text: str, images: int) -> str:
        """The images come first, unless the text says where they go."""
        tower = tower_of_type(self._continuation.model.config.model_type)
        token = str(getattr(self._processor, "image_token", ""))
        return text if token in text else (tower.marker if tower else token) * images + text

    def _message(self, role: str, text: str, images: int = 0) -> dict[str, Any]:
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": text}]
        return {"role": role, "content": parts if self.takes_images else text}

    def _encode(self, text: str, images: Sequence[Any], add_special_tokens: bool) -> tuple[list[int], dict[str, Any]]:
        """The tokens, and the model's further inputs."""
        # Bytes that were not valid in the terminal's encoding arrive as lone surrogates, which tokenizers refuse.
        text = text.encode(errors="replace").decode()
        if not images:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens), {}
        token = getattr(self._processor, "image_token", None)
        if isinstance(token, str) and text.count(token) != len(images):
            raise PackweightError(
                f"the prompt has {text.count(token)} of {token}, which stands for an image, and there are {len(images)}"
            )
        try:
            options = {"add_special_tokens": add_special_tokens, "return_tensors": "pt"}
            inputs = dict(self._processor(images=[list(images)], text=[text], **options))
        except Exception as error:  # each has limits of its own, such as on an image's shape
            raise PackweightError(f"the model's processor refuses these images: {error!s:.300}") from error
        inputs.pop("attention_mask", None)
        return inputs.pop("input_ids")[0].tolist(), inputs

    def complete(self, text: str, images: Sequence[Any] = (), add_special_tokens: bool = True) -> str:
        ids, inputs = self._encode(text, images, add_special_tokens)
        if not ids:
            raise PackweightError("the prompt is empty; give some text to continue")
        limit = context_limit(self._continuation.model) or len(ids) + self._max_new_tokens
        if len(ids) >= limit:
            raise PackweightError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {limit}; shorten it"
            )
        room = min(self._max_new_tokens, limit - len(ids))
        printer = _Printer(self._tokenizer)
        new = self._continuation.generate(
            torch.tensor([ids]), inputs, max_new_tokens=room, streamer=printer, **self._sampling
        )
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
