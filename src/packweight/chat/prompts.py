"""Makes prompts in a process of its own, since a chat template is a stranger's program that may never end."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from packweight.chat.images import open_image
from packweight.errors import PackweightError

SECONDS = 10
MEMORY = 2 << 30

Messages = Sequence[Mapping[str, Any]]
Result = TypeVar("Result")


class Prompt(NamedTuple):
    ids: list[int]
    images: Mapping[str, Any] = {}  # the model's further inputs


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Of the start that they have in common."""
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


class Prompter:
    """Make it before the model is loaded: its process then has all imports at once, and shares little memory."""

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        template = (processor and processor.chat_template) or tokenizer.chat_template or ""
        self.template = "\n".join(template.values()) if isinstance(template, dict) else template
        self._lock = threading.Lock()
        self._start("fork" if sys.platform == "linux" else "spawn")

    def __enter__(self) -> "Prompter":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def takes(self, name: str) -> bool:
        """Whether the template has such a variable, and transformers would pass it on."""
        owners = filter(None, (self.tokenizer, self.processor))
        reserved = {name for owner in owners for name in inspect.signature(owner.apply_chat_template).parameters}
        is_free = name.isidentifier() and name not in (*reserved, "messages", *self.tokenizer.special_tokens_map)
        return is_free and bool(re.search(rf"\b{name}\b", self.template))

    def thinking(self, enabled: bool) -> dict[str, Any]:
        """The template's arguments that switch reasoning on or off. There are none if it has no switch."""
        return dict.fromkeys(self._switches, enabled)

    @functools.cached_property
    def _switches(self) -> list[str]:
        """Many templates have "thinking" as a mere word, so each name is tried."""
        ask = functools.partial(self.chat, [{"role": "user", "content": "Why?"}], None)
        names = (name for name in ("enable_thinking", "thinking") if self.takes(name))
        return [name for name in names if ask({name: True}) != ask({name: False})]

    def chat(
        self, messages: Messages, tools: Any = None, arguments: Mapping[str, Any] = {}, answer: bool = True
    ) -> Prompt:
        """Text that spells a special token stays text. An image part holds its file's bytes."""
        if not self.template:
            raise PackweightError("the model has no chat template, so it can only continue a raw prompt")
        return self._call(_chat, messages, {"tools": tools, "add_generation_prompt": answer, **arguments})

    def left_out(self, messages: Messages, tools: Any, arguments: Mapping[str, Any]) -> list[int]:
        """The places of the messages that the template passes over. It may do so with the model's own."""
        return self._call(_left_out, messages, {"tools": tools, "add_generation_prompt": True, **arguments})

    def raw(self, text: str, add_special_tokens: bool = True, images: Sequence[bytes] = ()) -> Prompt:
        return self._call(_raw, text, add_special_tokens, images)

    def _start(self, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self._pipe, far_end = context.Pipe()
        arguments = far_end, self._pipe, self.tokenizer, self.processor
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        self._is_ready = False
        far_end.close()

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self._lock:
            if self._pipe.closed:
                self._start("spawn")  # by now there may be threads and sockets, which a fork would inherit
            try:
                self._is_ready = self._is_ready or self._pipe.recv()
                self._pipe.send((function, arguments))
                if not self._pipe.poll(SECONDS):
                    raise PackweightError(f"the chat template or the tokenizer took more than {SECONDS} seconds")
                result = pickle.loads(self._pipe.recv_bytes())
            except BaseException as error:  # after Ctrl-C too, or the next call would get this one's answer
                self.__exit__()
                if not isinstance(error, EOFError | ConnectionError):
                    raise
                result = _OUT_OF_MEMORY
        if isinstance(result, str):
            raise PackweightError(result)
        return result


class InProcessPrompter(Prompter):
    """For the library's functions, without the bounds. A child would run an unguarded script again, or be refused."""

    def __exit__(self, *error: object) -> None:
        pass

    def _start(self, method: str) -> None:
        pass

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if isinstance(result := _attempt(function, self.tokenizer, self.processor, *arguments), str):
            raise PackweightError(result)
        return result


_OUT_OF_MEMORY = f"the chat template or the tokenizer crashed, or needs more than {MEMORY >> 30} GiB of memory"


def _serve(pipe: Connection, parents_end: Connection, tokenizer: Any, processor: Any) -> None:
    import torch

    parents_end.close()  # so that the parent's death ends this process
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    _limit_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(True)
        while True:
            function, arguments = pipe.recv()
            result = _attempt(function, tokenizer, processor, *arguments)
            pipe.send_bytes(pickle.dumps(result))  # `send` would put tensors into shared memory


def _attempt(function: Callable[..., Result], tokenizer: Any, processor: Any, *arguments: Any) -> Result | str:
    """A string says what went wrong."""
    try:
        return function(tokenizer, processor, *arguments)
    except MemoryError:
        return _OUT_OF_MEMORY
    except PackweightError as error:
        return str(error)
    except Exception as error:  # a template can raise whatever Python's operators do
        return f"the model's chat template {'or processor ' * bool(processor)}failed: {error!s:.500}"


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        limit = min(each for each in (held + MEMORY, *limits) if each != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _raw(tokenizer: Any, processor: Any, text: str, add_special_tokens: bool, images: Sequence[bytes]) -> Prompt:
    if not images:
        return Prompt(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
    options = {"add_special_tokens": add_special_tokens, "return_tensors": "pt"}
    return _processed(dict(processor(images=[list(map(open_image, images))], text=[text], **options)), True)


def _chat(tokenizer: Any, processor: Any, messages: Messages, options: dict[str, Any]) -> Prompt:
    if processor is None and "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters:
        options["sanitize_control_tokens"] = True
    else:  # transformers 5.17 lacks that, and SmolVLM's processor fails with it
        messages, options = _parted([messages, options], _control_tokens(tokenizer, processor))
    if processor is None:
        return Prompt(tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **options))
    opened = [{**message, "content": _parts(message["content"])} for message in messages]
    inputs = dict(
        processor.apply_chat_template(opened, tokenize=True, return_dict=True, return_tensors="pt", **options)
    )
    has_images = any(part["type"] == "image" for message in opened for part in message["content"])
    return _processed(inputs, has_images)


def _left_out(tokenizer: Any, processor: Any, messages: Messages, options: dict[str, Any]) -> list[int]:
    marks = {place: f"message{place}mark" for place, message in enumerate(messages) if message["content"]}
    marked = [{**message, "content": marks.get(place, "")} for place, message in enumerate(messages)]
    if processor:
        marked = [{**message, "content": _parts(message["content"])} for message in marked]
    text = (processor or tokenizer).apply_chat_template(marked, tokenize=False, **options)
    found = set(re.findall(r"message\d+mark", text))
    return [place for place, mark in marks.items() if mark not in found and messages[place]["role"] != "assistant"]


def _processed(inputs: dict[str, Any], has_images: bool) -> Prompt:
    inputs.pop("attention_mask", None)
    return Prompt(inputs.pop("input_ids")[0].tolist(), inputs if has_images else {})


def _parts(content: Any) -> list[dict[str, Any]]:
    parts: Any = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{**part, "image": open_image(part["image"])} if part["type"] == "image" else part for part in parts]


def _control_tokens(tokenizer: Any, processor: Any) -> re.Pattern[str]:
    marks = f"{(processor or tokenizer).chat_template} {getattr(processor, 'image_token', '')}"
    added = (token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1)
    return re.compile("|".join(re.escape(t.content) for t in added if t.special or t.content in marks) or "(?!)")


def _parted(value: Any, tokens: re.Pattern[str]) -> Any:
    """With an invisible word joiner in each text that would become one of these tokens."""
    if isinstance(value, str):
        return tokens.sub(lambda match: f"{match[0][0]}\u2060{match[0][1:]}", value)
    if isinstance(value, dict):
        return {_parted(key, tokens): _parted(item, tokens) for key, item in value.items()}
    return [_parted(item, tokens) for item in value] if isinstance(value, list) else value
